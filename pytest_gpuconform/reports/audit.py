"""An audit for a terminal, and as JSON."""

import json

import msgspec

from pytest_gpuconform.audit.result import Audit
from pytest_gpuconform.reports.audit_matrix import LEGEND_LINE, matrix_of, text_rows
from pytest_gpuconform.reports.audit_wording import NOTICE, headline, sections, source_line, tone
from pytest_gpuconform.reports.terminal import Page
from pytest_gpuconform.util.text import one_line

_MOST_COLUMNS = 8
_WIDEST_CELL = 60


def terminal(audit: Audit, *, width: int = 80, colour: bool = False) -> str:
    page = Page(width, colour)
    page.paragraph(NOTICE, "unmeasured")
    for source in audit.sources:
        page.paragraph(source_line(source))
    if matrix := matrix_of(audit, _MOST_COLUMNS):
        page.table([[(one_line(each.text, _WIDEST_CELL), each.state) for each in row] for row in text_rows(matrix)], 2)
        page.gap()
        page.paragraph(LEGEND_LINE, rest="")
    for section in sections(audit):
        page.section(section)
    page.gap()
    page.line(headline(audit), tone(audit))
    return str(page)


def as_json(audit: Audit) -> str:
    return json.dumps({"summary": headline(audit), **msgspec.to_builtins(audit)}, indent=2)
