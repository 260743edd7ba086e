"""What a person says went wrong, where no error says it."""

import re
from collections.abc import Iterable

from pytest_gpuconform.diagnosis import prose
from pytest_gpuconform.diagnosis.lines import Line

NOT_SHOWN = "error-not-shown"

_OUTPUT = (
    r"(?:outputs?|answers?|responses?|results?|tokens?|text|generations?|completions?|repl(?:y|ies)|logits|logprobs?"
    r"|content|characters?|embeddings|scores|reasoning)"
)
_BAD = (
    r"(?:wrong|incorrect|broken|corrupt\w*|degenera\w+|repetitive|repeat(?:ed|ing|s)|meaningless|junk|unreadable"
    r"|mangled|scrambled|malformed|weird|strange|all[ -]zeros?|empty|blank)"
)
_QUALITY = r"(?:accuracy|quality|correctness|perplexity|gsm8k|mmlu|gpqa|logprob)"
_WORSE = (
    r"(?:drop|degrad|collaps|los[st]|regress|issue|bug|problem|error|poor|bad\b|low\b|wrong|zero|(?<![\d.])0(?:\.0+|%))"
)
_HOST = r"(?:host|machine|system|node|box|spark)"
_GPU = r"(?:sm[_ ]?\d+|volta|turing|ampere|ada|hopper|blackwell|this gpu|(?:compute )?capability)"
# The first that fits a clause wins: a host that runs out of memory also hangs.
_SYMPTOMS = {
    "out-of-memory": (
        r"oom(?:s|ed)?\b|out[ -]of[ -]memory|exhaust\w* (?:\w+ ){0,2}(?:memory|v?ram)\b|memory exhaustion",
        rf"(?:unified.memory|uma)\b.*\b{_HOST} (?:\w+ )?(?:freez|wedg|hang|lock|unresponsive)",
    ),
    "silent-wrong-output": (
        r"garbage(?!.?collect)|gibberish|garbled|nonsens|incoherent|mojibake|word salad|exclamation (?:mark|point)",
        rf"{_BAD} (?:[\w!-]+ ){{0,2}}{_OUTPUT}\b|{_OUTPUT} (?:[\w-]+ ){{0,3}}{_BAD}\b",
        rf"{_QUALITY}\b.{{0,20}}?{_WORSE}|(?:poor|bad|low|degraded|0%|zero|loss of|drop in) (?:\w+ )?{_QUALITY}",
        r"(?-i:NaNs?)\b|nan (?:logit|output|value)|silent\w* (?:\w+ )?corrupt|(?:produces|is) (?:incorrect|wrong)\b",
        r"(?:returns|produces|generates|emits|outputs) random",
        r"repetition loop|(?:infinite|endless) (?:loop|repetition)|only repeat|repeats the same",
        r"(?:only|outputs?|returns?|generates?|produces?|emits?|repeat\w*|with|into) .{0,20}!!!!",
    ),
    "hang": (
        r"hang(?:s|ing)?\b|hung\b|stuck\b|deadlock|livelock|freez(?:es|ing)|frozen|wedge[sd]?\b|stall(?:s|ed)\b",
        r"never (?:returns|finishes|completes|answers|responds|becomes)|stops (?:respond|generat)|unresponsive",
        r"(?:spins|waits|blocks) (?:forever|indefinitely)|throughput (?:drops|falls) to (?:0|zero)\b",
    ),
    "flashinfer-jit-toolchain": (r"jit[ -](?:compil|build)\w* (?:fail|error)",),
    "wrong-arch-kernel": (rf"(?:not support(?:ed)?|unsupported) (?:on|for) {_GPU}",),
    NOT_SHOWN: (
        r"crash|(?:dies|died|fail(?:s|ed|ing)?|resets|raises|throws|aborts)\b|(?:start-?up|boot|init\w*|load) failure",
        r"(?:cannot|can't|can not|unable to|won't|does not|doesn't) (?:start|run|load|serve|boot|work|launch)",
    ),
}
_PATTERNS = {code: re.compile(rf"\b(?:{'|'.join(each)})", re.IGNORECASE) for code, each in _SYMPTOMS.items()}
# Libraries also talk without a prefix, and parsers and templates also garble answers.
_NO_KERNELS_FAULT = re.compile(r"falling back|skipping|ignoring|\bpars(?:er|ing)\b|chat.template", re.IGNORECASE)
_MENDED = re.compile(r"\bnow (?:passes|works|runs|starts|serves)\b|\bis (?:fixed|gone|resolved)\b", re.IGNORECASE)
_DENIED = re.compile(
    r"(?:\b(?:no|never|without|nor|zero|avoids?|prevents?|if|whether)(?: [\w/-]+,?){0,3}|(?:\bnot|n't)(?: \w+){0,2})"
    r" $|(?<![\w.])0 $",
    re.IGNORECASE,
)


def symptom_in(lines: Iterable[Line]) -> tuple[str, Line] | None:
    """The first symptom that is not denied, or else the first bare complaint, with the line that tells of it."""
    found = [
        (code, line)
        for line in lines
        if not _MENDED.search(line.text)
        for clause in prose.clauses(line.text)
        if not _NO_KERNELS_FAULT.search(clause)
        for code, pattern in _PATTERNS.items()
        if any(not _DENIED.search(clause[: match.start()][-80:]) for match in pattern.finditer(clause))
    ]
    return min(found, key=lambda each: each[0] == NOT_SHOWN, default=None)
