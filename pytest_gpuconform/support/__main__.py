"""python -m pytest_gpuconform.support: the one command that makes the shipped index."""

import sys
from pathlib import Path

import click

from pytest_gpuconform.errors import InputError
from pytest_gpuconform.index.facts import SHIPPED
from pytest_gpuconform.support.generate import update
from pytest_gpuconform.support.runs import read_runs, record
from pytest_gpuconform.util.files import write_atomically


@click.command()
@click.argument("versions", nargs=-1)
@click.option("--runs", multiple=True, metavar="RESULTS", help="Also record these runs on virtual boards; repeatable.")
@click.option(
    "--redo", is_flag=True, help="Work out every release again, from the cached extracts where there are any."
)
@click.option("--index", "path", type=Path, default=SHIPPED, metavar="FILE", help="Default: the package's own.")
def main(versions: tuple[str, ...], runs: tuple[str, ...], redo: bool, path: Path) -> None:
    """Add the vLLM releases that the index lacks, or only VERSIONS. Run it again to go on after an interruption.

    Exits 1 if a release that was asked for could not be read.
    """
    try:
        placed = list(read_runs(runs, click.echo))
        index = update(path, click.echo, only=versions, redo=redo)
        for each in placed:
            record(index, each)
        write_atomically(path, index.encode())
    except InputError as error:
        click.echo(error, err=True)
        sys.exit(2)
    click.echo(f"{path} has {len(index.releases)} of {len(index.header.published)} releases")
    sys.exit(any(version in index.unread for version in versions or index.unread))


if __name__ == "__main__":
    main()
