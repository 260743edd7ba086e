"""gpuconform audit"""

import platform
from pathlib import Path

import click

from pytest_gpuconform.audit.result import Audit
from pytest_gpuconform.audit.sources import read_sources
from pytest_gpuconform.audit.summary import audit
from pytest_gpuconform.boards import Board, Version, named_boards, parse_board
from pytest_gpuconform.cli import output
from pytest_gpuconform.errors import InputError
from pytest_gpuconform.reports import audit as reports
from pytest_gpuconform.util.files import write_atomically

_MACHINES = {"x86_64": "x86_64", "amd64": "x86_64", "aarch64": "aarch64", "arm64": "aarch64"}


@click.command(short_help="Show which kernels a wheel has for which board, without running anything.")
@click.argument("sources", nargs=-1, metavar="[WHEEL|DIR|vllm==VERSION]...")
@click.option("--board", "boards", multiple=True, metavar="BOARD[@CUDA]", help="Repeatable. Default: all named boards.")
@click.option("--platform", "machine", metavar="ARCH", help="x86_64 or aarch64, for vllm==VERSION. Default: this host.")
@click.option("--json", "as_json", is_flag=True, help="Print the audit as JSON.")
@click.option("--out", type=output.PATH, metavar="DIR", help="Also write audit.json, audit.html and audit.md there.")
def command(
    sources: tuple[str, ...], boards: tuple[str, ...], machine: str | None, as_json: bool, out: Path | None
) -> int:
    """Judge each kernel family of torch and vLLM on each board, by the GPU code in their libraries.

    Without an argument, reads the installed environment. Several arguments stand side by side.
    Exits 1 on a gap for a board that is shown, on a build without CUDA code, or if something could not be read.
    """
    asked = _boards(boards)
    if out and out.exists() and not out.is_dir():
        raise InputError(f"--out {out}: not a directory")
    result = audit(read_sources(sources, _machine(machine), output.say), asked)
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


def _machine(option: str | None) -> str:
    """Also takes a wheel's or Docker's spelling, as in manylinux_2_28_aarch64 or linux/arm64."""
    spelled = (platform.machine() if option is None else option).lower()
    machine = next((machine for name, machine in _MACHINES.items() if spelled.endswith(name)), None)
    if machine is None and option is not None:
        raise InputError(f"unknown platform {option!r}: use x86_64 or aarch64")
    return machine or spelled
