"""Collects the installed suites, wherever pytest was started, under ids that are the same on every machine."""

import sys
from collections.abc import Callable, Sequence
from importlib import metadata, util
from pathlib import Path
from types import ModuleType

import pytest

from pytest_gpuconform.device import Device
from pytest_gpuconform.errors import InputError
from pytest_gpuconform.marks import MARKER
from pytest_gpuconform.util.files import shipped

ENTRY_POINT_GROUP = "gpuconform.suites"
# No ini file, conftest.py or root folder of a surrounding project applies.
ISOLATING_ARGUMENTS = ("--config-file=/dev/null", "--rootdir=.", "--noconftest")
DEVICE = pytest.StashKey[Device]()
_TARGET = "gpuconform_target"


def suite_files() -> dict[str, Path]:
    """Every suite file by the first part of its checks' ids: the shipped ones, then those of other packages."""
    folders = {"suites": shipped("suites")}
    for entry_point in sorted(metadata.entry_points(group=ENTRY_POINT_GROUP), key=lambda entry: entry.name):
        if entry_point.name in folders:
            raise InputError(f"{entry_point.value}: there is already a suite named {entry_point.name!r}")
        folders[entry_point.name] = _package_folder(entry_point)
    return {
        f"{name}/{path.name}": path for name, folder in folders.items() for path in sorted(folder.glob("test_*.py"))
    }


def target_of(item: pytest.Item) -> str:
    assert isinstance(item, pytest.Function)
    return str(item.callspec.params[_TARGET])


def check_id(item: pytest.Item) -> str:
    """The node id without the target."""
    rest = item.nodeid.removesuffix(f"{target_of(item)}]")
    return rest[:-1] if rest.endswith("[") else f"{rest[:-1]}]"


def file_of(identity: str) -> str:
    return identity.partition("::")[0]


def parameters(item: pytest.Item) -> dict[str, bool | int | float | str]:
    assert isinstance(item, pytest.Function)
    given = item.callspec.params.items()
    return {name: value for name, value in given if name != _TARGET and isinstance(value, int | float | str)}


class SuiteCollection:
    """Collects the suites, with one item for each check and target. The target's id is its last parameter."""

    def __init__(self, target_ids: Sequence[str], wants_file: Callable[[str], bool]) -> None:
        self._target_ids, self._wants_file = target_ids, wants_file
        self._files = suite_files()

    def pytest_configure(self, config: pytest.Config) -> None:
        config.addinivalue_line("markers", f"{MARKER}(**traits): a conformance check; see pytest_gpuconform.marks")
        config.args = []

    @pytest.hookimpl(tryfirst=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> pytest.CollectReport | None:
        if not isinstance(collector, pytest.Session):
            return None
        modules = [self._module(collector, name) for name in self._files if self._wants_file(name)]
        return pytest.CollectReport(collector.nodeid, "passed", None, [*modules])

    @pytest.hookimpl(trylast=True)
    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        metafunc.parametrize(_TARGET, self._target_ids, indirect=True)

    @pytest.fixture(autouse=True)
    def gpuconform_target(self, request: pytest.FixtureRequest) -> str:
        """The id of the target that this check runs on."""
        return str(request.param)

    @pytest.fixture
    def device(self, request: pytest.FixtureRequest) -> Device:
        """The target that this check runs on."""
        device: Device = request.node.stash[DEVICE]
        return device

    def checks_in(self, session: pytest.Session, file: str) -> dict[str, pytest.Item]:
        """Collects one file on demand."""
        items = session.genitems(self._module(session, file)) if file in self._files else ()
        return {check_id(item): item for item in items}

    def _module(self, session: pytest.Session, file: str) -> pytest.Collector:
        return _SuiteModule.from_parent(session, path=self._files[file], nodeid=file)


class _SuiteModule(pytest.Module):
    def _getobj(self) -> ModuleType:
        # pytest's importers put the folder on sys.path, or its parents' names in sys.modules, and shadow packages.
        name = "gpuconform_" + self.nodeid.removesuffix(".py").replace("/", "_").replace(".", "_")
        spec = util.spec_from_file_location(name, self.path)
        assert spec is not None
        assert spec.loader is not None
        module = sys.modules[name] = util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module


def _package_folder(entry_point: metadata.EntryPoint) -> Path:
    try:
        spec = util.find_spec(entry_point.module)
    except ImportError:
        spec = None
    if spec is None or not spec.submodule_search_locations:
        raise InputError(f"the suite {entry_point.name!r} names {entry_point.value!r}, which is not a package")
    return Path(next(iter(spec.submodule_search_locations)))
