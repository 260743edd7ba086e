from pytest_gpuconform.util.packages import module_file, package_folder, torch_build


def test_only_a_folder_with_an_init_file_is_a_package(tmp_path, monkeypatch):
    for file in ("whole/__init__.py", "checkout/setup.py", "stray.py"):
        (tmp_path / file).parent.mkdir(exist_ok=True)
        (tmp_path / file).write_text("raise SystemExit")
    monkeypatch.syspath_prepend(tmp_path)
    folders = [package_folder(name) for name in ("whole", "checkout", "stray", "absent")]
    assert folders == [tmp_path / "whole", None, None, None]
    assert module_file("stray") == tmp_path / "stray.py"


def test_torchs_build_is_read_from_its_version_file(tmp_path):
    assert torch_build(tmp_path) == {}
    source = "__version__ = '2.9.1+cu128'\ncuda: Optional[str] = '12.8'\nhip: Optional[str] = None\n"
    (tmp_path / "version.py").write_text(source)
    assert torch_build(tmp_path) == {"__version__": "2.9.1+cu128", "cuda": "12.8"}
