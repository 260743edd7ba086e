"""gpuconform stacks"""

import json
import os
import sys

import click
from rich.console import Console
from rich.filesize import decimal
from rich.table import Table
from rich.text import Text

from pytest_gpuconform.cli import output
from pytest_gpuconform.environments import store
from pytest_gpuconform.errors import InputError
from pytest_gpuconform.util.text import one_line


@click.command(short_help="List or remove the releases and images in the cache.")
@click.option("--remove", "names", metavar="NAME", multiple=True, help="A name, a version or an image; repeatable.")
@click.option("--remove-all", is_flag=True, help="Remove every release and image.")
@click.option("--json", "as_json", is_flag=True, help="Print the list as JSON.")
def command(names: tuple[str, ...], remove_all: bool, as_json: bool) -> int:
    """List the releases and images that --vllm, --image and `track` have put in the cache.

    Releases share their files with uv's own cache: `uv cache prune` frees the rest of their space.
    """
    entries = store.entries()
    for entry in entries if remove_all else dict.fromkeys([each for name in names for each in _named(name, entries)]):
        store.remove([entry.folder])
        output.say(f"Removed {entry.folder.name}")
    if remove_all:
        store.clear("releases")
    listed = list(map(_facts, store.entries()))
    if as_json:
        click.echo(json.dumps({"stacks": listed}, indent=2))
    elif not (names or remove_all):
        _print(listed)
    return 0


def _named(name: str, entries: list[store.Entry]) -> list[store.Entry]:
    spellings = (name, f"vllm=={name}", os.path.abspath(name))
    found = [each for each in entries if each.folder.name == name or (each.label and each.label.source in spellings)]
    if not found:
        raise InputError(f"no stack named {name!r} is in the cache; `gpuconform stacks` lists them")
    return found


def _facts(entry: store.Entry) -> dict[str, object]:
    label = entry.label or store.Label()
    return {
        "name": entry.folder.name,
        "source": label.source,
        "platform": label.platform,
        "complete": entry.label is not None,
        "bytes": store.size_of(entry.folder),
        "used": entry.used.isoformat(timespec="seconds"),
        "path": str(entry.folder),
    }


def _print(listed: list[dict[str, object]]) -> None:
    table = Table(box=None, pad_edge=False)
    for title in ("name", "source", "platform", "size", "last used"):
        table.add_column(title, overflow="fold", no_wrap=title == "name")
    for stack in listed:
        source = stack["source"] if stack["complete"] else "(unfinished)"
        cells = (stack["name"], source, stack["platform"], decimal(int(str(stack["bytes"]))), str(stack["used"])[:10])
        table.add_row(*(Text(one_line(str(cell))) for cell in cells))
    console = Console(width=output.width() if sys.stdout.isatty() else 400, no_color=not output.colour())
    console.print(table if listed else "The cache holds no release and no image.")
