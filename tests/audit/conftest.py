import pytest

from tests.audit.build import Command


@pytest.fixture
def audit(capsys, tmp_path_factory, monkeypatch):
    monkeypatch.setenv("GPUCONFORM_CACHE", str(tmp_path_factory.mktemp("cache")))
    return Command(capsys)
