import os
import tempfile

import pytest

from pytest_gpuconform.errors import InputError
from pytest_gpuconform.util.files import cache_dir


@pytest.fixture
def spare(tmp_path, monkeypatch):
    monkeypatch.delenv("GPUCONFORM_CACHE", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", "/proc/nowhere")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return tmp_path / f"gpuconform-cache-{os.getuid()}"


def test_a_user_without_a_home_gets_a_private_cache(spare):
    assert cache_dir("boards") == spare / "boards"


def test_a_spare_cache_that_others_can_write_is_refused(spare):
    spare.mkdir()
    spare.chmod(0o777)
    with pytest.raises(InputError, match="set GPUCONFORM_CACHE"):
        cache_dir()
