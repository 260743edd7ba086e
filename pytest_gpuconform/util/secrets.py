"""Takes keys, tokens and private addresses out of text, and leaves the rest of each line."""

import os
import re

REDACTED = "REDACTED"

_MODEL_TOKENS = ("per", "bos", "eos", "pad", "unk", "sep", "cls", "mask", "image", "video", "next", "last", "first")
_TOKEN = "".join(f"(?<!{word}_)" for word in _MODEL_TOKENS) + "token(?!s|iz|[_-](?:id|count|group|budget|channel|ind))"
# In lower case `_key` ends many names in vLLM's own settings.
_NAME = rf"(?:(?i:{_TOKEN}|secret|passw(?:or)?d|passphrase|(?:api|access|private)[_-]?key|credential)|_KEY\b|_PAT\b)"
_QUOTED = r"""\\"(?:(?!\\")[^\n])*(?:\\")?|(?:"(?:\\.|[^"\\\n])*"?|'(?:\\'(?![\s,\])]|$)|[^'\n])*'?)+"""
# Punctuation belongs to an unquoted value, unless the line or the next setting goes on after it.
_BARE = r"""(?:(?![,;&][\w-]{1,40}=|\\n|[,;&)\]}"'`\\]{1,8}(?:\s|$)|\\?["'][,:\]}])\S)+"""
_VALUE = rf"(?:{_QUOTED}|{_BARE})"
_LIST = rf"""[\[(]\s*(?:(?:{_QUOTED}|[^\s,\])"']+),?\s*){{0,64}}"""
_YAML_ITEMS = r"(?:[ \t]*\r?\n[ \t]*- +(?!-)[^\n]+)+"
_Q = r"""\\?["']"""
_FLAG = rf"--[\w.-]{{0,30}}{_NAME}s?"
# `--api-key` takes several. A word after the first is taken for one if it has a digit, or if a flag ends the run.
_FURTHER = rf"(?:(?: +(?!-){_VALUE}){{1,4}}(?= +--)|(?: +(?!-)(?=\S{{6}})(?=\S*\d){_VALUE}){{0,8}})"
# Each has what stays, and then the values.
_ASSIGNMENTS = [
    re.compile(pattern, re.MULTILINE)
    for pattern in (
        rf"({_NAME}\w{{0,30}}(?:{_Q})?,?\s+(?:{_Q})?value(?:{_Q})?: *|{_NAME}\w{{0,30}}{_Q},{_Q}value{_Q}:)({_VALUE})",
        rf"({_NAME}\w{{0,30}}(?:{_Q})?:(?: *[|>]-?)?)({_YAML_ITEMS}|(?<=[|>-])\r?\n +\S+)",
        rf"({_NAME}\w{{0,30}}(?:{_Q}\]?)?(?:=(?!=)| += +|:[ \t]+|(?<=[\"']):))(?![|>]-?\r?$)({_LIST}|{_VALUE})",
        rf"({_FLAG}{_Q})((?:,\s*(?!{_Q}-)(?:{_QUOTED})){{1,16}})",
        rf"(- +(?:{_Q})?{_FLAG}(?:{_Q})?)({_YAML_ITEMS})",
        rf"({_FLAG}(?:[ \t]|\\\r?\n)+)((?!-){_VALUE}{_FURTHER})",
        rf"((?i:\bbearer |authorization(?:{_Q})?[:=] ?(?:{_Q})?(?:basic|token) ))([\w.~+/=-]+)",
        r"((?i:[?&](?:[\w-]{0,20}sig(?:nature)?|key)=))([^\s&\"']+)",
    )
]
_ONE_VALUE = re.compile(rf"""({_QUOTED})|(?!- )[^\s,\[(](?:[^\s,]|,(?![\s"']))*""")
_NO_SECRET = re.compile(r"|None|null|[Tt]rue|[Ff]alse|\$[A-Z_]\w*|\$\{\w+\}")
_OCTET = r"(?:25[0-5]|2[0-4]\d|1?\d?\d)"
_SHAPES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"(?s)-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----.*?(?:-----END [A-Z ]{0,20}PRIVATE KEY-----|\Z)", REDACTED),
        (r"\b(?:hf_|gh[pousr]_|api_org_)[A-Za-z0-9]{16,}", REDACTED),
        (r"\b(?:github_pat_|glpat-|nvapi-|sk-|xox[abprs]-|pypi-)[\w-]{16,}", REDACTED),
        (r"\b(?:AKIA|ASIA)[A-Z0-9]{16}\b|\beyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*", REDACTED),
        (r"(?<=://)[^\s/]{1,300}@", f"{REDACTED}@"),
    )
]
_ADDRESS = re.compile(
    rf"(?<![\w.-])(?<!==)(?:10\.{_OCTET}|192\.168|172\.(?:1[6-9]|2\d|3[01]))(?:\.{_OCTET}){{2}}(?!\w|\.\d)"
)
_BEFORE_A_VERSION = re.compile(r"(?i)(?:cu(?:rand|fft|solver|dnn)|tensorrt|version)[^\n]{0,30}\Z")
_SHORTEST_KNOWN = 8


def is_secret(name: str) -> bool:
    """Whether a variable or flag of this name holds one."""
    return bool(re.search(rf"{_NAME}|(?i:(?:\b|_)auth(?:\b|_))", name))


def redact(text: str) -> str:
    """By the name before a value, by its shape, and by the values of this process's own secret variables."""
    for name, value in os.environ.items():
        if len(value) >= _SHORTEST_KNOWN and value in text and not value.startswith("/") and is_secret(name):
            text = text.replace(value, REDACTED)
    for pattern, replacement in _SHAPES:
        text = pattern.sub(replacement, text)
    for pattern in _ASSIGNMENTS:
        text = pattern.sub(lambda found: found[1] + _ONE_VALUE.sub(_hidden, found[2]), text)
    return _ADDRESS.sub(_hidden_address, text)


def _hidden(value: re.Match[str]) -> str:
    quote = "" if not value[1] else '\\"' if value[1][0] == "\\" else value[1][0]
    inside = value[0].removeprefix(quote).removesuffix(quote)
    return value[0] if _NO_SECRET.fullmatch(inside) or inside == "\\" else f"{quote}{REDACTED}{quote}"


def _hidden_address(found: re.Match[str]) -> str:
    """Some CUDA libraries have versions such as 10.3.9.90."""
    before = found.string[max(found.start() - 48, 0) : found.start()]
    return found[0] if found[0].startswith("10.") and _BEFORE_A_VERSION.search(before) else "HOST"
