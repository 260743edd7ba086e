"""Lays an audit out as families by boards."""

from typing import NamedTuple

from pytest_gpuconform.audit.families import TORCH, stack_families
from pytest_gpuconform.audit.result import Audit, Cell, Verdict
from pytest_gpuconform.reports.audit_wording import board_label

UNMATCHED = "other vLLM kernels"
LEGEND = {
    "native": "machine code for the board",
    "jit X.Y": "PTX only, which needs a driver for CUDA X.Y",
    "uncertain": "only a launch can tell",
    "missing": "no code that loads",
    "-": "unsupported: the hardware lacks the feature, or the release has no such kernel",
    "n/m": "n of m have code that loads; the rest are often meant for other GPUs",
}
LEGEND_LINE = "; ".join(f"{word} = {meaning}" for word, meaning in LEGEND.items()) + "."

_Key = tuple[str, str, str]  # Family, board, source.


class Square(NamedTuple):
    text: str = ""
    state: str = "none"  # As the other reports name them.
    detail: str = ""
    change: str = ""


class Matrix(NamedTuple):
    """Headings have a second part, the source, when there are several."""

    columns: list[tuple[str, ...]]
    rows: list[tuple[tuple[str, ...], list[Square]]]


def matrix_of(audit: Audit, most_columns: int) -> Matrix | None:
    """Sources stand in neighbouring columns, or past `most_columns`, in neighbouring rows. None without GPU code."""
    if not any(source.build == "cuda" for source in audit.sources):
        return None
    squares = _squares(audit)
    present = dict.fromkeys(family for family, _, _ in squares)
    families = [family for family in dict.fromkeys([*stack_families(), UNMATCHED, *present]) if family in present]
    boards = [board_label(board.name, board.driver_cuda) for board in audit.boards]
    sources = [source.label for source in audit.sources]

    def row(family: str, places: list[tuple[str, str]]) -> list[Square]:
        return [squares.get((family, board, source), Square()) for board, source in places]

    if len(sources) > 1 and len(boards) * len(sources) <= max(most_columns, len(sources)):
        places = [(board, source) for board in boards for source in sources]
        return Matrix(list(places), [((family,), row(family, places)) for family in families])
    rows = [
        ((family, source)[: 1 + (len(sources) > 1)], row(family, [(board, source) for board in boards]))
        for family in families
        for source in sources
    ]
    return Matrix([(board,) for board in boards], rows)


def text_rows(matrix: Matrix) -> list[list[Square]]:
    """The matrix with its headings, for a medium that has plain cells only."""
    head = [[Square(), *(Square(text, "title") for text in line)] for line in zip(*matrix.columns, strict=True)]
    return head + [[Square(", ".join(heading)), *squares] for heading, squares in matrix.rows]


def _squares(audit: Audit) -> dict[_Key, Square]:
    changes = {_key(change.family, change): change.change for change in audit.changes}
    squares = {}
    for verdict in audit.verdicts:
        key = _key(verdict.family, verdict)
        squares[key] = _square(verdict)._replace(change=changes.get(key, ""))
    for count in audit.unmatched:
        detail = f"{count.served:,} of the {count.total:,} kernels that match no family have code that loads"
        squares[_key(UNMATCHED, count)] = Square(f"{count.served}/{count.total}", detail=detail)
    return squares


def _square(verdict: Verdict) -> Square:
    detail = "; ".join(filter(None, (f"{verdict.verdict}: {verdict.reason}", verdict.effect)))
    if verdict.verdict == "unsupported":
        return Square("-", detail=detail)
    if verdict.gap or verdict.verdict in ("missing", "uncertain"):
        return Square(verdict.summary, "failed" if verdict.gap else "gap", detail)
    if verdict.served < verdict.total and verdict.family != TORCH.name:
        return Square(f"{verdict.served}/{verdict.total}", detail=f"{detail}, in some modules")
    return Square(verdict.summary, "simulated", detail)


def _key(family: str, cell: Cell) -> _Key:
    return family, board_label(cell.board, cell.driver_cuda), cell.source
