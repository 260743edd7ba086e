"""gpuconform audit"""

from pathlib import Path

import click
from msgspec.structs import replace

from pytest_gpuconform.audit.folders import read_directory
from pytest_gpuconform.audit.inventory import Inventory
from pytest_gpuconform.audit.result import Audit
from pytest_gpuconform.audit.sources import read_sources
from pytest_gpuconform.audit.summary import audit
from pytest_gpuconform.boards import Board, Version, named_boards, parse_board
from pytest_gpuconform.cli import output
from pytest_gpuconform.environments import machines
from pytest_gpuconform.errors import InputError
from pytest_gpuconform.reports import audit as reports
from pytest_gpuconform.util.files import write_atomically


@click.command(short_help="Show which kernels a wheel has for which board, without running anything.")
@click.argument("sources", nargs=-1, metavar="[WHEEL|DIR|vllm==VERSION]...")
@click.option("--board", "boards", multiple=True, metavar="BOARD[@DRIVER]", help="Repeatable. Default: all of them.")
@click.option("--image", "images", multiple=True, metavar="IMAGE", help="Also read this image; repeatable.")
@click.option(
    "--platform", metavar="ARCH", help="x86_64 or aarch64, for vllm==VERSION or an image. Default: this host."
)
@click.option("--json", "as_json", is_flag=True, help="Print the audit as JSON.")
@click.option("--out", type=output.PATH, metavar="DIR", help="Also write audit.json, audit.html and audit.md there.")
def command(
    sources: tuple[str, ...],
    images: tuple[str, ...],
    boards: tuple[str, ...],
    platform: str | None,
    as_json: bool,
    out: Path | None,
) -> int:
    """Judge each kernel family of torch and vLLM on each board, by the GPU code in their libraries.

    Without an argument, reads the installed environment. Several arguments stand side by side.
    Exits 1 on a gap for a board that is shown, on a build without CUDA code, or if something could not be read.
    """
    asked = _boards(boards)
    if out and out.exists() and not out.is_dir():
        raise InputError(f"--out {out}: not a directory")
    machine = machines.parse(platform)
    inventories = read_sources(sources, machine or machines.HOST, output.say) if sources or not images else []
    result = audit([*inventories, *(each for image in images for each in _read_image(image, machine))], asked)
    if out:
        _write_files(result, out)
    text = (
        reports.as_json(result) if as_json else reports.terminal(result, width=output.width(), colour=output.colour())
    )
    click.echo(text)
    return 0 if result.status == "no-gap-found" else 1


def _write_files(result: Audit, folder: Path) -> None:
    from pytest_gpuconform.reports import audit_pages  # Loading the template engine is a fifth of a cached audit.

    files = {"audit.json": reports.as_json, "audit.html": audit_pages.html, "audit.md": audit_pages.markdown}
    for name, render in files.items():
        write_atomically(folder / name, render(result) + "\n")
    output.say(f"Wrote {', '.join(files)} to {folder}")


def _boards(options: tuple[str, ...]) -> list[tuple[Board, Version | None]]:
    """`all` and `all@13.0` stand for every named board, and `a100,h100` for two."""
    boards = []
    for spec in (spec for option in options or ("all",) for spec in option.split(",")):
        name, at, cuda = spec.strip().lower().removeprefix("sim:").partition("@")
        names = [board.name for board in named_boards()] if name == "all" else [name]
        boards += [parse_board(f"{each}{at}{cuda}") for each in names]
    return list(dict.fromkeys(boards))


def _read_image(typed: str, machine: str | None) -> list[Inventory]:
    from pytest_gpuconform.environments import images  # A cached audit of a wheel must not wait for its imports.

    image = images.fetch(typed, machine, output.say)
    found = [inventory for inventory in read_directory(image.root) if inventory.holds("vllm")]
    if not found:
        raise InputError(f"the image {image.name} has no vLLM")
    return [replace(each, location=image.name + each.location.removeprefix(str(image.root))) for each in found]
