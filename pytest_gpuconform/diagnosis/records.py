"""Takes the text out of JSON records: one to a line, or an array of them."""

import json
import re

_TEXT_KEYS = ("log", "message", "msg", "MESSAGE", "text", "textPayload", "line", "event")
_ERROR_KEYS = ("exc_info", "exception", "traceback", "stack_trace", "stack", "error")
_BETWEEN_RECORDS = re.compile(r'(?<=\}),\s*(?=\{")')
# The journal writes a message that holds a colour code as an array of its bytes.
_BYTES = re.compile(r'("MESSAGE" ?: ?)\[([\d,\s]{1,1000000})\]')


def with_bytes_as_text(text: str) -> str:
    return _BYTES.sub(_decoded, text) if '"MESSAGE"' in text else text


def _decoded(found: re.Match[str]) -> str:
    data = bytes(int(number) % 256 for number in re.findall(r"\d{1,3}", found[2]))
    return found[1] + json.dumps(data.decode(errors="replace"))


def messages_in(row: str) -> str | None:
    """The messages of a row that starts with JSON, one to a line. None if it has none."""
    if row.startswith('["'):
        strings = _parsed(row)
        return "\n".join(strings) if strings and all(isinstance(each, str) for each in strings) else None
    pieces = _BETWEEN_RECORDS.split(row)
    if len(pieces) > 1 or row.startswith("["):
        pieces[0] = pieces[0][pieces[0].rfind('[{"') + 1 :]  # The array may be a field of an outer object.
    messages = [_message(_parsed(piece)) for piece in pieces]
    if not any(message is not None for message in messages):
        return None
    return "\n".join(piece if message is None else message for piece, message in zip(pieces, messages, strict=True))


def _parsed(text: str) -> dict[str, object] | list[str] | None:
    try:
        value = json.JSONDecoder().raw_decode(text)[0]
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict | list) else None


def _message(record: object) -> str | None:
    if not isinstance(record, dict):
        return None
    texts = [record[key] for key in (*_TEXT_KEYS, *_ERROR_KEYS) if isinstance(record.get(key), str)]
    level = str(record.get("levelname") or record.get("level") or "").upper()
    return ("WARNING " if level.startswith("WARN") else "") + "\n".join(texts) if texts else None
