"""Finds phrases in messages whatever their case and white space, so that a wrapped line matches like a whole one."""

import array
import bisect
import functools
import itertools
import re
import string
from collections.abc import Iterator, Sequence

from pytest_gpuconform.diagnosis.lines import Line

_PLAIN_START = re.compile(r"(?:(?:[^\\.^$*+?{}\[\]|()]|\\[^a-z])(?![*?{]))*")
_LETTERS = string.ascii_letters + "!"  # A run of these marks is a broken model's only word.
_LETTERS_ONLY = bytes(ord(chr(byte).lower()) if chr(byte) in _LETTERS else 32 for byte in range(256))
_QUOTE_LIMIT = 400


def squeezed(text: str) -> str:
    return "".join(text.lower().split())


def _words(text: str) -> list[bytes]:
    return text.encode(errors="replace").replace(b"\\n", b" ").translate(_LETTERS_ONLY).split()


@functools.lru_cache(maxsize=4)
def _visible(text: str) -> Sequence[int]:
    return array.array("I", (character.start() for character in re.finditer(r"\S", text)))


class Phrase:
    """A regular expression that starts with plain text. It is compiled only once that text has been seen."""

    def __init__(self, pattern: str) -> None:
        self.pattern = pattern
        start = next(_PLAIN_START.finditer(pattern))[0]
        plain = start.replace("\\", "")
        self.start = squeezed(plain)
        *whole, self.last_word = _words(plain)  # The expression may go on with more letters of it.
        self.words = frozenset(whole)

    @functools.cached_property
    def regex(self) -> re.Pattern[str]:
        return re.compile(self.pattern.replace(" ", ""))


class Vocabulary:
    """The words of raw text: a cheap summary, which rules out most phrases at once."""

    def __init__(self, text: str) -> None:
        self._words = set(_words(text))
        self._joined = b" ".join(self._words)

    def may_hold(self, phrase: Phrase) -> bool:
        return phrase.words <= self._words and phrase.last_word in self._joined


class Passage:
    """Consecutive messages, searched as one text."""

    def __init__(self, lines: list[Line], vocabulary: Vocabulary | None) -> None:
        self.lines = lines
        self._vocabulary = vocabulary
        parts = [squeezed(line.text) for line in lines]
        self.text = "".join(parts)
        self._starts = [0, *itertools.accumulate(map(len, parts))]

    def find(self, phrase: Phrase, among: range) -> Iterator[tuple[int, re.Match[str]]]:
        """Each match that starts in one of these lines, with the index of that line."""
        if self._vocabulary and not self._vocabulary.may_hold(phrase):
            return
        position, end = self._starts[among.start], self._starts[among.stop]
        while 0 <= (position := self.text.find(phrase.start, position)) < end:
            if match := phrase.regex.match(self.text, position):
                yield self.index_at(position), match
            position += 1

    def whole(self, index: int) -> re.Match[str]:
        """A match of one line."""
        return next(re.compile(".+").finditer(self.text, self._starts[index], self._starts[index + 1]))

    def index_at(self, position: int) -> int:
        return bisect.bisect_right(self._starts, position) - 1

    def around(self, match: re.Match[str], reach: int = 200) -> str:
        """The squeezed text of the lines that hold `match`, up to `reach` characters to either side."""
        start, end = self._starts[self.index_at(match.start())], self._starts[self.index_at(match.end() - 1) + 1]
        return self.text[max(start, match.start() - reach) : min(end, match.end() + reach)]

    def split(self, match: re.Match[str]) -> tuple[str, str]:
        """The line in which `match` starts, as it was written: before that point, and from it."""
        index = self.index_at(match.start())
        text = self.lines[index].text
        visible = _visible(text)
        offset = visible[min(match.start() - self._starts[index], len(visible) - 1)]
        return text[:offset], text[offset:]

    def quote(self, match: re.Match[str]) -> str:
        """The lines that hold `match` as they were written, or its surroundings in a long one."""
        first, last = self.index_at(match.start()), self.index_at(match.end() - 1)
        text = " ".join(line.text for line in self.lines[first : min(last, first + 3) + 1])
        offset = len(self.split(match)[0])
        start = 0 if offset < _QUOTE_LIMIT * 3 // 4 else offset - _QUOTE_LIMIT // 4
        end = start + _QUOTE_LIMIT
        return ("..." if start else "") + text[start:end] + ("..." if end < len(text) else "")
