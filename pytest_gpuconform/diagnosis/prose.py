"""Reads the board, the host, the release and the model from what a person wrote around a log."""

import re

from pytest_gpuconform.boards import named_boards
from pytest_gpuconform.diagnosis.claims import clauses

_OTHER_BOARDS = {
    r"rtx ?50\d0|(?:rtx ?)?pro ?[2-6][05]00|rtx ?6000 ?(?:pro|d)|6000 (?:pro|blackwell)|50[6-9]0 ?(?:ti|d)?": 120,
    r"rtx ?40[5-9]0|(?:rtx ?)?\d{4} ada|40[6-9]0 ?(?:ti|d)?|l2": 89,
    r"rtx ?30[5-9]0|rtx ?a\d[05]00|30[6-9]0 ?(?:ti)?|a16|a[2-5][05]00": 86,
    r"rtx ?20[6-8]0|20[6-8]0 ?ti|gtx ?16\d0|quadro rtx|titan rtx": 75,
    r"titan v|v100s": 70,
    r"gtx ?10\d0|p40": 61,
    r"p100": 60,
}
# A generation is no board, Ampere also makes CPUs, and the others are common words or numbers.
_NO_BOARD = {"volta", "turing", "ampere", "ada", "hopper", "spark"}
_BARE_NUMBER = re.compile(r"\d{4}|l2", re.IGNORECASE)
_BEFORE_A_CARD = re.compile(r"(?:\d ?[x*×]|\b(?:an?|my|our|on|one|two|dual|single|nvidia|geforce|gpus?:?)) ?$", re.I)  # noqa: RUF001
_EARLIER = re.compile(r"\bfrom (?:vllm )?v?\d[\w.]* to\b", re.IGNORECASE)
_FAMILIES = {
    "qwen": "Qwen",
    "llama-": "meta-llama",
    "gpt-oss-": "openai",
    "deepseek-": "deepseek-ai",
    "gemma-": "google",
    "mistral-": "mistralai",
    "mixtral-": "mistralai",
    "opt-": "facebook",
    "glm-": "zai-org",
    "kimi-": "moonshotai",
    "minimax-": "MiniMaxAI",
    "phi-": "microsoft",
}
_FAMILY = "|".join(_FAMILIES)
_REQUANTIZED = re.compile(r"nvfp4|gguf|w\da\d|dynamic", re.IGNORECASE)  # Others publish these.
_PATTERNS = {
    "sm": (r"\bsm[_ ]?(\d{2,3})[af]?\b", r"\bcapability:? (\d{1,2}\.\d)\b"),
    "host_arch": (r"\b(aarch64|arm64|x86[_-]64|amd64)\b", r"\b(grace|graviton|altra|arm (?:server|host|machine))\b"),
    "vllm": (
        r"\bvllm(?:[ *`:=]|version|release){1,12}v?(0\.\d{1,3}(?:\.\d[\w.+]{0,50})?)",
        r"(?<![\w.-])(?:v|(?:upgrad|updat)\w+ to )(0\.[1-9]\d\.\d)\b",
    ),
    "torch": (r"\b(?:py)?torch(?:[ *`:=]|version){1,12}v?(2\.\d{1,3}[\w.+]{0,40})",),
    "driver": (r"\bdriver(?:[ *`:=]|version){1,12}r?([4-9]\d\d(?:\.\d{1,4}){0,2})\b",),
    "wsl": (r"\b(wsl)2?\b",),
    "architecture": (
        r"\b(qwen3[.-][\w-]+|deepseek[ -]?[vr][\d.]+|kimi[ -]\w+|minimax[ -]m\d|glm-?\d[\w.-]*|gpt-oss|nemotron[\w-]*)",
    ),
    "quantization": (r"\b(nvfp4|mxfp4|awq|gptq)\b(?!.kv)",),
    "several_gpus": (
        r"\b((?:(?:[2-9]|16) ?[x*\u00d7] ?|(?:two|four|eight|dual) )(?:nvidia|rtx|g?[abhlv]\d|\d{4}|cards|dgx|spark))",
        r"\b((?:multi|[2-9]|two)[ -](?:node|gpu)|tensor.parallel(?!.size)|tensor_parallel_size ?= ?[2-9])",
    ),
    "mixed_gpus": (r"\b(mixed|heterogeneous|different) (?:gpus?|cards)\b",),
    "model": (
        r"""\bLLM\(\s*(?:model ?= ?)?["']([\w./-]+)["']""",
        r"\b(?:model|checkpoint|serving|serve)[ *`:]{1,8}(?:is )?`?([\w.-]+/[\w.-]*\d[\w.-]*)(?![\w/])",
        rf"(?:(?<![\w/.-])|(?<=huggingface\.co/))([\w-]+/(?:{_FAMILY}|nvidia-|nemotron)[\w.-]+)(?![\w/])",
        rf"(?<![\w/.-])((?:{_FAMILY})[\w.-]*?\d[bm](?![a-z])[\w.-]*|(?:deepseek-[vr]|glm-|kimi-k|minimax-m)\d[\w.-]*)",
    ),
}


def board_in(text: str) -> tuple[str, int] | None:
    """The first board that the text names, as it is written there, and its capability."""
    names = {name: board.sm for board in named_boards() for name in (board.name, *board.aliases)}
    patterns = {"[ _-]?".join(map(re.escape, name)): sm for name, sm in names.items() if name not in _NO_BOARD}
    found = [
        (match.start(), -len(match[0]), match[0].strip(), sm)
        for pattern, sm in (patterns | _OTHER_BOARDS).items()
        for match in re.finditer(rf"(?:(?<![\w./=])|(?<=\dx))(?:{pattern})s?(?![a-wyz\d]|\.\d)", text, re.IGNORECASE)
        if not _BARE_NUMBER.fullmatch(match[0].strip()) or _BEFORE_A_CARD.search(text[: match.start()][-12:])
    ]
    return min(found)[2:] if found else None


def clues_in(text: str) -> dict[str, str]:
    """By the names of `clues.PATTERNS`."""
    text = "\n".join(clauses(_EARLIER.sub("vLLM", text)))
    clues = {}
    for name, patterns in _PATTERNS.items():
        if found := next(filter(None, (re.search(pattern, text, re.IGNORECASE) for pattern in patterns)), None):
            clues[name] = found[1].rstrip(".-")
    if board := board_in(text):
        clues["gpu"], clues["sm"] = board[0], str(board[1])  # People misquote a board's capability more than its name.
    if "host_arch" in clues:
        clues["host_arch"] = "x86_64" if clues["host_arch"].lower().startswith(("x86", "amd")) else "aarch64"
    if "/" not in (model := clues.get("model", "/")):
        owner = next((owner for family, owner in _FAMILIES.items() if model.lower().startswith(family)), None)
        clues["model"] = f"{owner}/{model}" if owner and not _REQUANTIZED.search(model) else ""
    return clues
