"""An audit as Markdown, and as one offline HTML file."""

from pytest_gpuconform import __version__
from pytest_gpuconform.audit.result import Audit
from pytest_gpuconform.reports.audit_matrix import LEGEND, LEGEND_LINE, matrix_of
from pytest_gpuconform.reports.audit_wording import NOTICE, headline, sections, source_line, tone
from pytest_gpuconform.reports.escaping import markdown_table, markdown_text, templates

_MOST_COLUMNS = 12


def markdown(audit: Audit) -> str:
    blocks = ["# Wheel audit", f"**{markdown_text(headline(audit))}**", NOTICE]
    blocks.append("\n".join(f"- {markdown_text(source_line(source))}" for source in audit.sources))
    if matrix := matrix_of(audit, _MOST_COLUMNS):
        head = ["", *(", ".join(heading) for heading in matrix.columns)]
        rows = ([", ".join(heading), *(square.text for square in squares)] for heading, squares in matrix.rows)
        blocks += [markdown_table(head, rows), markdown_text(LEGEND_LINE)]
    for section in sections(audit):
        blocks.append(f"## {markdown_text(section.title)}")
        blocks.append("\n".join(f"- {markdown_text(entry.text)}" for entry in section.entries))
    return "\n\n".join(blocks)


def html(audit: Audit) -> str:
    template = templates().get_template("audit.html")
    return template.render(
        audit=audit,
        version=__version__,
        notice=NOTICE,
        headline=headline(audit),
        tone=tone(audit),
        sources=[source_line(source) for source in audit.sources],
        matrix=matrix_of(audit, _MOST_COLUMNS),
        legend=LEGEND,
        sections=sections(audit),
    )
