"""What each clause of a report claims: that something fails, works, was tried in vain, or is over."""

import re
from collections.abc import Iterator

from pytest_gpuconform.diagnosis.invocation import settings_in

_SENTENCES = re.compile(r"(?<=[.?]) |(?<=\w!) |\n")
_CLAUSES = re.compile(
    r"(?<=[.;?]) |(?<=\w!) |\n|,? (?:but|whereas|while|however) |[()] ?(?=(?:it )?work)|, (?=work|fail|v?0\.\d)"
    r"| (?=now |unless )|, (?=not (?:on|in|with) |it )|\W+(?=(?:fixed|solved|resolved) (?:by|with) )"
)
_WORKS = re.compile(
    r"(?<!not )(?<!n't )(?<!longer )(?<!stops )(?<!stopped )(?<!no )(?<!never )"
    r"(?:\bwork(?:s|ed|ing)\b|\b(?:load|run|start|serv|boot)\w* (?:correctly|normally)(?=\W*$| (?:on|in|with) ))"
    r"|\b(?:fine(?!.?tun)|unlike|unaffected|not affected|(?:is|was) (?:ok|good|clean))\b|no (?:problem|issue)"
    r"|^not (?:on|in|with) ",
    re.IGNORECASE,
)
_TRIED = re.compile(
    r"work.?around|\b(?:tried|try|fix\w*\b(?!-)|without|avoids?|resolve\w*|restores?|helps?|instead)\b", re.I
)
_CURED = re.compile(
    r"work.?around|\b(?:fixe[sd](?!-)|(?:re)?solve[sd]|avoids|restores|helps|last good)\b"
    r"|(?:goes|went) away|disappears|^unless |\b(?:gives?|produces?) (?:correct|coherent)",
    re.IGNORECASE,
)
_NEGATED = re.compile(r"(?<!-)\b(?:not|no|still|fails?|none|neither)\b|n't", re.IGNORECASE)
_IN_VAIN = re.compile(
    r"\btried\b|ruled out|(?:not|n't) (?:help|fix|change|matter)|no (?:effect|difference|luck|change)|\beven with\b"
    r"|\bstill (?:fail|crash|hang|happen|occur|get)|\bsame (?:err|result|issue|problem|crash|fail)",
    re.IGNORECASE,
)
# A list takes its meaning from the line above it.
_LIST = re.compile(r"^(?![-*] |\d\. )(.*)((?:\n(?:[-*]|\d\.) .*)+)", re.MULTILINE)
_LIST_OF_TRIALS = re.compile(r"(?:^[#*]|(?=.*:$)).*?\b(tried|ruled out|workaround)", re.IGNORECASE)
# A denial reaches over the noun phrase after it, and ends where another subject or clause begins.
_DENIAL = (
    r"no|never|without|nor|zero|free of|avoid(?:s|ing)?|prevent(?:s|ing)?|rule[sd] out|fix(?:es|ed)|(?:re)?solve[sd]"
    r"|eliminate[sd]|(?:check|test|watch|look)(?:ed|ing)? for|from running"
)
_NEW_CLAUSE = r"the|my|our|i|we|it|vllm|server|engine|model|then|just|only|so|why|what|which|because|when|after"
_DENIED = re.compile(
    rf"(?:\b(?:{_DENIAL})(?: the)?(?: (?!(?:{_NEW_CLAUSE})\b)[\w/-]+,?){{0,4}}|(?:\bnot|n't)(?: \w+){{0,2}}"
    r"""|\b(?:if|whether)(?: (?!the\b)\w+){0,3}) [`"']?$|(?<![\w.])0 $""",
    re.IGNORECASE,
)
_OVER = re.compile(
    r"\b(?:is|are|was|were|been|seems?|looks?) (?:now |all )?(?:fixed|gone|(?:re)?solved)\b(?! (?:by|with|when|if) )"
    r"|\bno longer (?:occur|happen|reproduc|appear|see|get|hit|crash|hang|fail)|\bused to (?!work|run|be fine)"
    r"|(?:not|n't) (?:happen|occur|reproduce|appear|see it)\w* any ?more|^\W*(?:previously|before the (?:fix|patch))\b"
    r"|\b(?:negligible|within noise|found none|(?<=, )as expected|(?:were|was) not (?:observed|seen))\b"
    r"|: +(?:0|none)$|^\W*before:",
    re.IGNORECASE,
)
_RECOVERED = re.compile(
    r"\bnow (?:passes|works|runs|starts|serves)\b|\b(?:works?|working|fine|stable|correct(?:ly)?) (?:\w+ )?now\b"
    r"|\b(?:after|since) (?:upgrading|updating|the (?:fix|patch|upgrade))\b.*\b(?:works|fine|stable|gone)\b"
    r"|\ball good\b|^\W*(?:success|resolved|solved)\b",
    re.IGNORECASE,
)
_RESERVATION = re.compile(r"\b(?:however|except|only|still|not|never|nothing|downgrad\w+|roll\w* back)\b|n't", re.I)
_BUG = re.compile(r"\[(?:bug|regression|installation)\]", re.IGNORECASE)
_RELEASE = re.compile(r"(?<![\w.-])v?(0\.[1-9]\d?\.\d)(?![\w+])")
_LAST_GOOD = re.compile(
    rf"(?:(?:regress\w+ (?:from|vs\.?)|(?:upgrad|updat)\w+ (?:vllm )?from) |^not (?:on|in) ){_RELEASE.pattern}", re.I
)
_OTHER_PACKAGE = re.compile(r"flashinfer|torch|transformers|triton|cutlass", re.IGNORECASE)
_MOST_CURES, _REACH = 3, 120


def clauses(text: str) -> list[str]:
    """Those that do not tell of what works."""
    return [clause for clause in _all_clauses(text) if not _WORKS.search(clause)]


def of_the_failure(text: str) -> str:
    """The clauses that describe the start that failed, one to a line."""
    return "\n".join(
        each for each in clauses(text) if not (_TRIED.search(each) or _IN_VAIN.search(each) or _is_cure(each))
    )


def tried_in(text: str) -> str:
    """The clauses that tell of what did not help."""
    return "\n".join(each for each in clauses(text) if _IN_VAIN.search(each) and not _is_cure(each))


def cures_in(text: str) -> tuple[str, ...]:
    """The settings and releases that are said to work, as one would name them in a sentence."""
    cures = []
    for clause in _all_clauses(text):
        if _is_cure(clause):
            dropped = re.search(r"without|remov|drop|unset", clause, re.IGNORECASE)
            cures += [f"{'without' if dropped else 'with'} `{each}`" for each in settings_in(clause)]
        if not _OTHER_PACKAGE.search(clause):
            cures += [f"with vLLM {each}" for each in (_RELEASE if _is_cure(clause) else _LAST_GOOD).findall(clause)]
    return tuple(dict.fromkeys(cures))[:_MOST_CURES]


def standing(text: str) -> Iterator[str]:
    """The clauses that may tell of a fault that is still there."""
    for sentence in _SENTENCES.split(text):
        if not _is_recovery(sentence):
            yield from (clause for clause in clauses(sentence) if not _OVER.search(clause))


def asserts(clause: str, pattern: re.Pattern[str]) -> bool:
    return any(not is_denied(clause[: match.start()]) for match in pattern.finditer(clause))


def is_denied(words_before: str) -> bool:
    return _DENIED.search(words_before[-_REACH:]) is not None


def is_dismissed(before: str, after: str) -> bool:
    """Whether the error that starts between these two parts of a line is denied, or said to be over."""
    clause = _CLAUSES.split(before[-_REACH:])[-1], _CLAUSES.split(after[:_REACH])[0]
    return is_denied(clause[0]) or _OVER.search("".join(clause)) is not None


def ends_well(text: str) -> bool:
    """Whether the report's last words are that all works now."""
    last = [sentence for sentence in _SENTENCES.split(text) if len(sentence.split()) > 1][-1:]
    return not is_filed_as_bug(text) and any(_is_recovery(each) and not settings_in(each) for each in last)


def is_filed_as_bug(text: str) -> bool:
    return _BUG.search(text) is not None


def _is_recovery(sentence: str) -> bool:
    ending = sentence.rpartition(" but ")[2]
    return bool(_RECOVERED.search(ending)) and not _RESERVATION.search(ending)


def _is_cure(clause: str) -> bool:
    return bool(_WORKS.search(clause) or _CURED.search(clause)) and not _NEGATED.search(clause)


def _all_clauses(text: str) -> list[str]:
    return _CLAUSES.split(_LIST.sub(_with_heading, text))


def _with_heading(found: re.Match[str]) -> str:
    kind = _LIST_OF_TRIALS.match(found[1])
    return found[1] + found[2].replace("\n", f"\n{kind[1]} ") if kind else found[0]
