"""`gpuconform boards`."""

import click
import msgspec
from rich.console import Console
from rich.table import Table
from rich.text import Text

from pytest_gpuconform.boards import named_boards
from pytest_gpuconform.util.text import one_line


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print the profiles as JSON.")
def command(as_json: bool) -> None:
    """List the board profiles that sim:BOARD and --board take."""
    if as_json:
        click.echo(msgspec.json.format(msgspec.json.encode({"boards": named_boards()})))
        return
    table = Table("Board", "SM", "Hosts", "Shared", "Features", "Also called", box=None, pad_edge=False)
    for board in named_boards():
        shared = f"{board.shared_bytes_per_block >> 10} KiB"
        cells = (
            board.name,
            f"sm_{board.sm}",
            " ".join(board.hosts),
            shared,
            " ".join(board.features) or "-",
            " ".join(board.aliases),
        )
        table.add_row(*(Text(one_line(cell)) for cell in cells))
    Console().print(table)
    click.echo(
        "\nAny capability works too, as sm_107 or 10.7. BOARD@580 and BOARD@13.0 give it driver 580, for CUDA 13.0."
    )
