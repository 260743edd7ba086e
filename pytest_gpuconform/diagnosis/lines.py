"""Turns log text into messages: without the prefixes, colours and JSON around them, and told apart from quoted code."""

import itertools
import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

from pytest_gpuconform.diagnosis import records

# Only "plain" lines can raise an alarm by themselves. "quoted" is source code, settings, prompts and comments.
Tone = Literal["plain", "warning", "info", "frame", "quoted"]


class Line(NamedTuple):
    number: int
    text: str
    tone: Tone
    prose: bool = False
    bare: bool = False  # Nothing marks it as a program's.
    caught: bool = False  # An error from a logger that does not report a process's death.


_LONG_LINE = 1000
_WIDEST_TERMINAL, _FEWEST_WRAPS = 250, 2
_LEVELS = r"DEBUG|INFO|WARNING|WARN|ERROR|CRITICAL|FATAL"
_CLOCK = r"\d\d:\d\d:\d\d(?:[.,]\d+)?"
_DATE = r"(?:\d{4}[-/])?\d\d[-/]\d\d"
_PREFIX = re.compile(
    rf"""(?:\ {{0,8}}(?:
      \[?{_DATE}[T\ ]{_CLOCK}(?:Z|[+-]\d\d:?\d\d)?[\w\ ]{{0,16}}\]       # [2026-01-02 10:00:00 TP0]
    | {_DATE}[T\ ]{_CLOCK}(?:Z|[+-]\d\d:?\d\d)?(?:\ (?:stdout|stderr)\ [FP])?(?:\ [-|]|:)?\t?
    | (?:CUTE_DSL\ -\ |\(|\[TileLang:[\w.]+:)?(?P<level>{_LEVELS})\b\]?(?:\ {{0,4}}[-|:](?:[\w.]+:(?=\S))?)?\t?
    | (?:\[TensorRT-LLM\])?\[(?P<boxed>{_LEVELS})\]:?
    | \[?(?P<letter>[IWEF])\d{{3,4}}\ {_CLOCK}[^\]]{{0,120}}\](?:\ \[\d+/\d+\w*\])?    # glog, as torch writes it
    | \([^()]{{0,80}}pid=\d+[^()]{{0,60}}\)                              # (EngineCore pid=316)
    | \[(?:rank\ ?\d+|default\d+|pod/[^\]]+|[\w./-]+:\d+)\]:?
    | [\w./-]+\.py:\d+(?:\]|\ --|\ -(?=\ flashinfer))
    | [\w.-]+\ +\|                                                       # Docker Compose
    | \w{{3}}\ [\ \d]\d\ {_CLOCK}\ \S+\ [^\s:]+:                         # syslog
    | \S+:\d+:\d+\ \[\d+\](?:\ \S+:\d+)?\ NCCL
    | \|(?=\ )                                                            # an exception group, or a CI's table
    | >(?=\ \S|\ \ File|$)                                               # a Markdown quotation
    )\ ?)*""",
    re.VERBOSE,
)
_TONES: dict[str, Tone] = {"D": "info", "I": "info", "W": "warning"}
_ESCAPE_CODE = re.compile(r"(?:\x1b|\^\[|\\u001[bB]|\\x1b|\\033|#033|␛|\ufffd)\[[0-9;?]{0,32}[A-Za-z]")
_RECORD_START = re.compile(rf"(?:{_LEVELS}) \d\d-\d\d \d\d:|Traceback \(most recent")
_FRAME = re.compile(r'File ".*", line \d|, line \d+, in \S+$|^\S+\.py:\d+: in \S+$|^File \S+:\d+, in ')
_EXCEPTION = re.compile(r"(?:E +)?(?:[\w.]+\.)?_?[A-Z]\w*(?:Error|Exception|OutOfResources|Failed)\w*(?::|$)")
_NATIVE_ERROR = re.compile(r"CUDA [Ee]rror|Segm|Floating|Bus e|Illegal|Fatal|ptxas|nvcc|terminate|/bin/|Traceback")
_REQUEST = re.compile(
    r"""Received request \S+: |Request \S+ details: |Generated response |Prompt: ['"]|"prompt": ?["[]"""
)
_QUOTED = re.compile(
    r"""(?:[│|❱>\ -]*\d+[\ │]+|>\ +|[│|+-]\ +)?(?:
      raise\ [\w.]+(?:\(|$) | assert\ .*[,(] | (?:if|elif|except|def|class|with|for)\b.*:$ | return\ .*[(\[]
    | \#\ [a-zA-Z]
    | (?:print|warnings\.warn|pytest\.\w+|logg(?:er|ing)\.\w+|\w*TORCH_CHECK\w*)\( | [a-z_][\w.]*\ \+?=\ [fr]?["'(]
    | [fr]?"[^"]*"[,)]*$
    )
    | (?:\S*[$\#]\ )?(?:grep|rg|egrep)\  | \S+@\S+[$\#][ ]
    | Generated\ text:\ ['"] | Reasons:\ \{ | non-default\ args | args:\ Namespace""",
    re.VERBOSE,
)
_CITED = re.compile(r'"[^"]*[^"\s]"')  # An error that someone put in quotation marks. A string in code is indented.
_LOGGER = re.compile(r"(\w+)\.py:\d|TensorRT-LLM|NCCL|TileLang|CUTE_DSL")
_REPORTS_DEATH = re.compile(r"core|(?<!serving_)engine|executor|worker|async_llm|dump_input|ray_")
_OUTLIVED = re.compile(r"Chat template warmup failed|Exception ignored in|\(_report_usage_worker\)")
_MODELS_TEXT = re.compile(r"""(?:Prompt|Output|Generated text): +['"]""")
_CHAINED = ("During handling of the above", "The above exception was")
_NATIVE_DEATH = re.compile(
    r"Failed: |Check failed: |Assertion error \(|what\(\): |CUDA [Ee]rror|LLVM ERROR"
    r"|\S{1,200}:\d+: .{0,300}Assertion .{0,300}failed"
)
_FRESH_START = re.compile(rf"\([^()]{{0,80}}pid=\d+|(?:{_LEVELS}) \d\d-\d\d |\[rank\d+\]| {{2,4}}\S|$")
_WRITTEN = re.compile(
    r"^#{1,4} |^\[(?i:bug|bugfix|usage|installation|performance|issue)\]|^[-*] (?:[*`A-Za-z]|\d+ ?x)"
    r"|^\**(?:GPUs?|Machine|Hardware|Board|Model|Host|Environment|Setup|vLLM)\**:|\b(?:I|[Mm]y|[Oo]ur)\b"
    r"|\b(?:fails|crashes|dies|ends (?:in|with)|hangs?|deadlocks|freezes|stuck|gibberish|garbled|accuracy drops"
    r"|produces|causes|causing"
    r"|getting|seeing|running|serving|[Ww]e (?:get|got|see|saw|run|use|noticed|hit))\b"
    r"|\b(?:[Pp]reviously|[Tt]hanks|Confirmed|works|used to|any ?more|(?:is|was) (?:fixed|gone)|resolves|solved)\b"
    r"|^(?:On|Running|Serving|Trying|After|When) "
)


def without_colours(text: str) -> str:
    return _ESCAPE_CODE.sub("", records.with_bytes_as_text(text))


def read_lines(text: str, first_number: int) -> list[Line]:
    """The messages of `text`, which has no colours. Several can share the number of one line."""
    lines: list[Line] = []
    has_fences, fenced = "```" in text, False
    for index, row, wrapped in _unwrapped(text.replace("\r\n", "\n").split("\n")):
        fenced ^= row.count("```") == 1
        for part in _unpacked(row):
            line = _classified(first_number + index, part, lines[-1] if lines else None, wrapped)
            if has_fences and not fenced and part.startswith("# "):
                line = line._replace(tone="plain")  # A heading, and no comment.
            if line.text:
                after_log = lines and lines[-1].number == line.number - 1 and not lines[-1].prose
                markdown = not fenced if has_fences else "`--" in part
                if part == row and _is_bare(line, part):
                    written = (markdown and not after_log) or _WRITTEN.search(line.text, 0, _LONG_LINE)
                    line = line._replace(prose=bool(written), bare=not fenced)
                lines.append(line)
    return list(_without_outlived_errors(lines)) if _OUTLIVED.search(text) else lines


def _without_outlived_errors(lines: list[Line]) -> Iterator[Line]:
    """A failed warm-up of the chat template, finalizer or usage report prints its traceback, and ends nothing."""
    state = "outside"
    for line in lines:
        chained = state == "ended" and line.text.startswith(_CHAINED)
        if chained or (_OUTLIVED.search(line.text) and line.tone != "quoted"):
            state = "announced"
        elif state == "announced" and line.text.startswith("Traceback (most"):
            state = "inside"
        elif state == "inside":
            state = "ended" if is_exception(line.text) else state
        else:
            state = "outside"
        yield line._replace(tone="quoted") if state in ("inside", "ended") else line


def is_exception(text: str) -> bool:
    return _EXCEPTION.match(text) is not None


def is_error(text: str) -> bool:
    """An exception, or the last words of native code."""
    return is_exception(text) or _NATIVE_DEATH.match(text) is not None


def _unwrapped(rows: list[str]) -> Iterator[tuple[int, str, bool]]:
    """Each row with its index, and whether it may go on from the one above, which a terminal or a mail program wrapped.

    Rows that were cut at the terminal's very edge are joined.
    """
    width = max(map(len, rows))
    pairs = enumerate(itertools.pairwise(rows), 1) if width <= _WIDEST_TERMINAL else iter(())
    full = {index for index, (above, row) in pairs if above and len(above) + len(row.partition(" ")[0]) >= width}
    wrapped = full if len(full) >= _FEWEST_WRAPS else set()
    # The longest line of a log that nothing wrapped is also full, once for each rank that printed it.
    cut = len({rows[index - 1][-20:] for index in wrapped if len(rows[index - 1]) == width}) >= _FEWEST_WRAPS
    start = 0
    for index in range(1, len(rows) + 1):
        if not (cut and index in wrapped and len(rows[index - 1]) == width and not _starts_anew(rows[index])):
            yield start, "".join(rows[start:index]), start in wrapped
            start = index


def _starts_anew(row: str) -> bool:
    head = row[:_LONG_LINE]
    return bool(_FRESH_START.match(head) or is_exception(head) or _NATIVE_ERROR.match(head))


def _is_bare(line: Line, part: str) -> bool:
    """Whether a person may have written it."""
    if line.tone == "frame" or _prefix_of(part).end() or part.startswith("   ") or _starts_anew(line.text):
        return False
    return line.tone != "warning" and not is_error(line.text[:_LONG_LINE]) and not _MODELS_TEXT.match(line.text)


def _unpacked(row: str) -> Iterator[str]:
    """Splits what shares a line: JSON, progress bars, escaped line breaks, and records whose breaks were lost."""
    text = _json_messages(row) if '{"' in row or row.startswith('["') else row
    if request := _REQUEST.search(text, 0, _LONG_LINE):
        yield text[request.start() :]  # Users ask models about their CUDA errors.
        return
    if "\\" in text:
        text = text.replace("\\n", "\n").replace("\\r", "\n").replace('\\"', '"')
    for part in text.splitlines():
        start = 0
        for record in _RECORD_START.finditer(part, _prefix_of(part).end()):
            yield part[start : record.start()]
            start = record.start()
        yield part[start:]


def _prefix_of(text: str) -> re.Match[str]:
    prefix = _PREFIX.match(text, 0, _LONG_LINE)
    assert prefix is not None  # It matches the empty string.
    return prefix


def _json_messages(row: str) -> str:
    prefix = _prefix_of(row).end()
    messages = records.messages_in(row[prefix:].lstrip())
    return row if messages is None else without_colours(messages)


def _is_quoted(body: str, above: Line | None) -> bool:
    head = body.strip()
    in_code = above is not None and above.tone in ("frame", "quoted")
    if _CITED.fullmatch(body.rstrip()) and not in_code:
        return False
    is_source_line = above is not None and above.tone == "frame" and body.startswith("   ")
    return is_source_line or bool(_QUOTED.match(head) or _REQUEST.match(head))


def _classified(number: int, part: str, above: Line | None, wrapped: bool) -> Line:
    prefix = _prefix_of(part)
    body = part[prefix.end() :]
    text = body.strip()
    head = text[:_LONG_LINE]
    level = prefix["level"] or prefix["boxed"] or prefix["letter"] or ""
    level = "ERROR" if "NCCL WARN" in prefix[0] else level  # NCCL has no higher level.
    tone = _TONES.get(level[:1], "plain")
    logger = _LOGGER.search(prefix[0]) if level.startswith("E") else None
    caught = bool(logger and not _REPORTS_DEATH.search(logger[0]))
    if is_exception(head):
        # A supervisor may log a child's whole output as INFO.
        return Line(number, text, "plain" if tone == "info" else tone, caught=caught)
    if _FRAME.search(head):
        return Line(number, text, "frame")
    if _is_quoted(body[:_LONG_LINE], above):
        return Line(number, text, "quoted")
    if above and above.tone != "frame" and not level and not _NATIVE_ERROR.match(head):
        announced = above.tone == "warning" and above.text.endswith(":")
        tone = above.tone if announced or (wrapped and not prefix.end()) else tone
    return Line(number, text, "warning" if tone == "plain" and "Warning: " in head else tone, caught=caught)
