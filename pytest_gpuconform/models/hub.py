"""Fetches a checkpoint's settings files from a model hub, with the user's own endpoint, token and cache."""

import functools
import re
from collections.abc import Callable
from pathlib import Path

from pytest_gpuconform.errors import InputError
from pytest_gpuconform.models.config import CONFIG_NAME, LIMIT_MIB, is_setting

_NAME = re.compile(r"(?:\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", re.ASCII)
_NOT_A_NAME = re.compile(r"--|\.\.|[.-](?:/|$)|\.(?:json|git)$", re.IGNORECASE)
_PATIENCE_SECONDS = 15
_FILE_LIMIT_MIB = 128  # The largest tokenizers have a quarter of this.
_REFUSED = "the hub refused it; the name is wrong, or the model is gated or private and needs HF_TOKEN"
_REASONS = {401: _REFUSED, 403: _REFUSED, 404: f"the hub has no {CONFIG_NAME} under that name"}


def is_name(spec: str) -> bool:
    return bool(_NAME.fullmatch(spec)) and not _NOT_A_NAME.search(spec)


def fetch_settings(name: str, *, with_code: bool, revision: str | None = None) -> Path:
    """Returns its config.json. Downloads no weights, and the model's Python files only `with_code`."""
    try:
        import huggingface_hub
    except ImportError as error:
        raise InputError("no such file or folder, and a hub name needs the huggingface_hub package") from error
    try:
        # One plain request first: a download retries for a long time where there is no network.
        url = huggingface_hub.hf_hub_url(name, CONFIG_NAME, revision=revision)
        size = huggingface_hub.get_hf_file_metadata(url, timeout=_PATIENCE_SECONDS).size
        if (size or 0) <= LIMIT_MIB << 20:
            listing = huggingface_hub.model_info(name, revision=revision, files_metadata=True).siblings or []
            small = [Path(file.rfilename) for file in listing if (file.size or 0) <= _FILE_LIMIT_MIB << 20]
            download = functools.partial(huggingface_hub.hf_hub_download, name, revision=revision)
            _fetch_each([str(file) for file in small if is_setting(file, with_code=with_code)], download)
            return Path(download(CONFIG_NAME))
    except InputError:
        raise
    except Exception as error:  # The client's HTTP library, and so its exceptions, change between releases.
        if isinstance(cached := huggingface_hub.try_to_load_from_cache(name, CONFIG_NAME, revision=revision), str):
            return Path(cached)
        status = getattr(getattr(error, "response", None), "status_code", 0)
        reason = _REASONS.get(status, f"the hub gave no {CONFIG_NAME}: {error}")
        raise InputError(f"no such file or folder, and {reason}") from error
    raise InputError(f"its {CONFIG_NAME} is larger than the limit of {LIMIT_MIB} MiB")


def _fetch_each(files: list[str], download: Callable[[str], object]) -> None:
    """A mirror may lack a file. The answer names a missing tokenizer, but could not know of a missing quantization."""
    for file in files:
        try:
            download(file)
        except Exception as error:
            if "quant" in file:
                raise InputError(f"the hub lists {file}, and did not give it: {error}") from error
