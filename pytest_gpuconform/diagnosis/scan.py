"""One pass over a log of any size, in blocks, keeping only the first hit of each signature."""

import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from pytest_gpuconform.diagnosis.catalogue import entries
from pytest_gpuconform.diagnosis.claims import is_dismissed
from pytest_gpuconform.diagnosis.clues import PATTERNS, Clues
from pytest_gpuconform.diagnosis.lines import Line, is_error, read_lines, without_colours
from pytest_gpuconform.diagnosis.phrases import Passage, Phrase, Vocabulary
from pytest_gpuconform.diagnosis.signatures import Hit, Signature, hit_at, hits_in, signatures
from pytest_gpuconform.diagnosis.starts import Starts

BLOCK, _MOST_ROWS = 128 << 10, 4000
# The first blocks and the last are searched for every phrase, and so also for one that is wrapped inside a word.
# Any other block is skipped unless its new rows have the words of a phrase.
_ALWAYS_READ = 4
_CONTEXT_BEFORE, _CONTEXT_AFTER, _PHRASE_LENGTH = 32 << 10, 4 << 10, 256
_ROWS_REMEMBERED = 200_000
_STARTED = [
    Phrase("application startup complete"),
    Phrase(r"init engine \(profile, create kv cache"),
    Phrase(r'post /v1/[a-z/]+ http/1\.1" [24]\d\d'),
]
_TRACEBACK = Phrase(r"traceback \(most recent call last")
# What the other processes raise once one has died.
_SAYS_NOTHING = re.compile(
    r"See (?:root cause|stack trace) |EngineDeadError|Engine (?:core|process) .*failed|RuntimeError: cancelled"
    r"|CancelledError|BrokenPipeError|ConnectionResetError|EOFError$|Connection (?:closed|reset) by peer|ActorDiedError"
)
_STOP = re.compile(r"^Shutting down(?:$| FastAPI)|\[shutdown\] (?:API server: shutdown trig|EngineCore: trigger rec)")
_NEW_START = ("non-default args", "Initializing a V1", "vLLM API server version")
_REFUSED = "request-rejected"
_DEATH = re.compile(r"died unexpectedly|^Killed$|^Aborted\b")
_CITED = re.compile(r"`[\w.]{1,60}(?:Error|Exception): [^`]+`|^\[Bug.*\w(?:Error|Exception): ")
_ANY_ERROR = Signature("backend-failure", ())
_OPENING, _TAIL = 10, 40
_CLUES = {pattern: Phrase(pattern) for patterns in PATTERNS.values() for pattern in patterns}


@dataclass
class Scan:
    # By whether it is a warning, in prose, and caught.
    hits: dict[tuple[Signature, bool, bool, bool], Hit] = field(default_factory=dict)
    clues: Clues = field(default_factory=Clues)
    starts: Starts = field(default_factory=Starts)
    started_at: tuple[int, int] | None = None  # Where the server last came up or answered.
    first_error: Hit | None = None
    cited_error: Hit | None = None  # One that a sentence quotes.
    points_above: Line | None = None  # A "See root cause above".
    stopped_at: tuple[int, int] | None = None  # Where the server, with no error so far, was told to stop.
    tail: list[Line] = field(default_factory=list)

    def take_clues(self, text: str, vocabulary: Vocabulary) -> None:
        self.clues.read(text, [pattern for pattern in self.clues.wanted() if vocabulary.may_hold(_CLUES[pattern])])

    def may_learn_from(self, vocabulary: Vocabulary) -> bool:
        wanted = [phrase for signature, phrases in signatures().items() if self._wants(signature) for phrase in phrases]
        wanted += [] if self.started_at else _STARTED
        wanted += [] if self.first_error else [_TRACEBACK]
        return any(map(vocabulary.may_hold, wanted))

    def read(self, passage: Passage, among: range, block: int) -> None:
        for hit in hits_in(passage, among, block):
            self.hits.setdefault((hit.signature, hit.warned, hit.prose, hit.caught), hit)
        for phrase in _STARTED:
            for _, match in passage.find(phrase, among):
                self.started_at = max(self.started_at or (0, 0), (block, match.start()))
        if self.first_error and self.outlived(self.first_error):
            self.first_error = None
        refusals = (phrase for each, phrases in signatures().items() if each.code == _REFUSED for phrase in phrases)
        refused = {index for phrase in refusals for index, _ in passage.find(phrase, among)}
        for index in among:
            line = passage.lines[index]
            if line.prose or line.text.startswith(_NEW_START) or (self.stopped_at and self.stopped_at[0] < block - 1):
                self.stopped_at = None
            elif not (self.stopped_at or self.first_error or self.points_above) and _STOP.search(line.text, 0, 300):
                self.stopped_at = block, passage.whole(index).start()
            if self.first_error or line.tone != "plain" or index in refused or (self.stopped_at and self.started_at):
                continue
            if line.caught and self.started_at and self.started_at > (block, passage.whole(index).start()):
                continue
            if not self.cited_error and _cites_an_error(line.text[:600]):
                self.cited_error = hit_at(_ANY_ERROR, passage, passage.whole(index), block)
            if line.prose:
                continue
            if is_error(line.text[:600]) and not _SAYS_NOTHING.search(line.text, 0, 300):
                self.first_error = hit_at(_ANY_ERROR, passage, passage.whole(index), block)
            elif is_error(line.text[:600]) or (_DEATH.search(line.text, 0, 300) and not self.stopped_at):
                self.points_above = self.points_above or line
        self.tail = [*self.tail, *passage.lines[among.start : among.stop][-_TAIL:]][-_TAIL:]

    def outlived(self, hit: Hit) -> bool:
        """Whether the error was caught and the server came up or answered after it, or is the noise of a shutdown."""
        if hit.signature.vague and self.started_at and self.stopped_at and self.stopped_at < hit.position:
            return True
        return hit.caught and self.started_at is not None and self.started_at > hit.position

    def read_report(self, lines: list[Line], text: str, is_first: bool) -> None:
        """What is looked for only at the start and the end: commands, prose, and clues that JSON or wrapping hid."""
        messages = "\n".join(line.text for line in lines)
        self.take_clues(messages, Vocabulary(messages))
        # The lines that open a report are a person's whatever their words.
        opening = list(itertools.takewhile(lambda line: line.bare, lines[:_OPENING])) if is_first else []
        self.clues.read_prose([*opening, *(line for line in lines[len(opening) :] if line.prose)])
        self.starts.read(lines, text)

    def _wants(self, signature: Signature) -> bool:
        seen_as_warning = (signature, True, False, False) in self.hits and entries()[signature.code].kind == "harmless"
        return (signature, False, False, False) not in self.hits and not seen_as_warning


def _cites_an_error(text: str) -> bool:
    cited = _CITED.search(text)
    return bool(cited and not _SAYS_NOTHING.search(text) and not is_dismissed(text[: cited.start()], cited[0]))


class _Novelty:
    """Long logs repeat themselves. A row that differs from an earlier one only in its numbers says nothing new."""

    def __init__(self) -> None:
        self._seen: set[int] = set()

    def new_rows(self, text: str) -> str:
        if len(self._seen) > _ROWS_REMEMBERED:
            self._seen.clear()
        data = text.encode(errors="replace")
        rows, shapes = data.split(b"\n"), data.translate(None, b"0123456789").split(b"\n")
        # A number at the very end counts, since it may be an exit code.
        keyed = {hash(shape + row[-4:]): row for shape, row in zip(shapes, rows, strict=True)}
        new = [row for key, row in keyed.items() if key not in self._seen]
        self._seen.update(keyed)
        return b"\n".join(new).decode()


def scan(chunks: Iterable[str]) -> Scan:
    found, novelty = Scan(), _Novelty()
    number = 1
    for index, (before, block, after) in enumerate(_with_context(_blocks(chunks))):
        text = block + after[:_PHRASE_LENGTH]
        seam = text[-2 * _PHRASE_LENGTH :].replace("\n", " ")  # A row of its own, for phrases that cross it.
        news = Vocabulary(novelty.new_rows(f"{block}\n{seam}"))
        thorough = index < _ALWAYS_READ or not after
        if thorough or found.may_learn_from(news):
            leading, own = read_lines(before, 0), read_lines(block, number)
            passage = Passage([*leading, *own, *read_lines(after, 0)], None if thorough else Vocabulary(text))
            found.read(passage, range(len(leading), len(leading) + len(own)), index)
            if thorough:
                found.read_report(own, block, index == 0)
        found.take_clues(text, news)
        number += block.count("\n")
    return found


def _blocks(chunks: Iterable[str]) -> Iterator[str]:
    """Text without colours, cut between lines; inside an enormous line, between words if it has any."""
    pending = ""
    for chunk in chunks:
        pending += chunk
        start = 0
        while len(pending) - start > (size := _block_size(pending, start)):
            cuts = (pending.rfind(mark, start + size // 2, start + size) + 1 for mark in "\n\r ")
            end = next(filter(None, cuts), start + size)
            yield without_colours(pending[start:end])
            start = end
        pending = pending[start:]
    yield without_colours(pending)


def _block_size(text: str, start: int) -> int:
    """Reading costs by the row, so very short rows make smaller blocks."""
    return BLOCK * _MOST_ROWS // max(text.count("\n", start, start + BLOCK), _MOST_ROWS)


def _with_context(blocks: Iterator[str]) -> Iterator[tuple[str, str, str]]:
    before, block = "", next(blocks)
    for following in blocks:
        yield before, block, following[:_CONTEXT_AFTER]
        before, block = block[-_CONTEXT_BEFORE:], following
    yield before, block, ""
