import shlex
from pathlib import Path

import pytest

from pytest_gpuconform.environments import docker_line
from pytest_gpuconform.environments.mounts import Mount
from pytest_gpuconform.environments.named_paths import named_in
from pytest_gpuconform.errors import InputError
from tests.audit.build import tree
from tests.environments.builders import Built, layer, needs

SERVE, OLD = ["vllm", "serve"], ["python3", "-m", "vllm.entrypoints.openai.api_server"]
SCRIPT = ["/opt/nvidia/nvidia_entrypoint.sh"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch, own_cache):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    return tmp_path


def parsed(text):
    return docker_line.parse(shlex.split(text))


@pytest.mark.parametrize(
    "start",
    [
        "docker run",
        "sudo -E /usr/bin/docker container run -itd --rm",
        "podman run --runtime nvidia --gpus all -p8000:8000 --ipc=host --privileged --name=x -dp 80:80 --",
        "docker run --rm \\\n  --shm-size 16g \\\n --init=false \\\n",
    ],
)
def test_the_image_is_told_from_the_options(start):
    line = parsed(f"{start} acme/vllm:1 -e m --rm")
    assert (line.image, line.arguments, line.variables) == ("acme/vllm:1", ["-e", "m", "--rm"], {})


def test_other_commands_are_not_docker_lines():
    assert [parsed(text) for text in ("", "A=1 vllm serve docker run")] == [None, None]


@pytest.mark.parametrize(("text", "cause"), [("docker compose up", "only `run`"), ("docker run -it -e", "no image")])
def test_a_line_without_an_image_is_refused(text, cause):
    with pytest.raises(InputError, match=cause):
        parsed(text)


def test_only_the_variables_that_the_line_names_are_taken(folder, monkeypatch):
    monkeypatch.setenv("NAMED", "1")
    monkeypatch.setenv("OTHER", "2")
    (folder / "env").write_text("# A comment\r\n\r\nA=file\r\n B=x=y z\r\n", encoding="utf-8-sig")
    line = parsed("docker run -eA=flag --env-file env -ite NAMED --env=UNSET --env EMPTY= --platform linux/arm64/v8 i")
    assert (line.variables, line.platform) == ({"A": "flag", "B": "x=y z", "NAMED": "1", "EMPTY": ""}, "aarch64")


@pytest.mark.parametrize(("more", "visible"), [("", "2,5"), ("-e CUDA_VISIBLE_DEVICES=1", "5")])
def test_the_chosen_gpus_are_kept(more, visible):
    assert parsed(f"""docker run --gpus '"device=2,5"' {more} i""").variables["CUDA_VISIBLE_DEVICES"] == visible


def test_mounts_are_the_files_and_folders_of_the_host(folder):
    tree(folder, {"models/config.json": b"{}", "patch.py": b""})
    line = parsed(
        "docker run -v ~/models:/a:rw -v '$(pwd)/patch.py:/b.py' --mount type=bind,src=./models,dst=/c,readonly "
        "-v models:/named -v /anonymous -v ./absent:/d -v /dev/shm:/dev/shm -v /run:/run i"
    )
    wanted = [("models", "/a"), ("patch.py", "/b.py"), ("models", "/c")]
    assert line.mounts == [Mount(folder / source, Path(target), "read") for source, target in wanted]


@needs("skopeo", "umoci")
@pytest.mark.parametrize(
    ("entrypoint", "text", "changed"),
    [
        (SERVE, "i.tar m --x 1", "-e V=2 i.tar m --y"),
        (SERVE, "i.tar --x 1 --model=m", "-e V=2 i.tar m --y"),
        (OLD, "i.tar --model m --x 1", "-e V=2 i.tar --model m --y"),
        (SCRIPT, "i.tar vllm serve m --x 1", "-e V=2 i.tar vllm serve m --y"),
        (SCRIPT, "i.tar", "-e V=2 i.tar vllm serve m --y"),
        (OLD, "--entrypoint vllm i.tar serve m --x 1", "--entrypoint vllm -e V=2 i.tar serve m --y"),
        (
            None,
            "i.tar bash -lc 'cd / && vllm serve m --x 1 2>&1 | tee l'",
            "-e V=2 i.tar bash -lc 'cd / && vllm serve m --y'",
        ),
        ([*SERVE, "m"], "i.tar --x 1", "-e V=2 --entrypoint vllm i.tar serve m --y"),
    ],
)
def test_the_command_comes_out_of_the_line_and_goes_back(entrypoint, text, changed, folder):
    settings = {"Entrypoint": entrypoint, "Cmd": [*SERVE, "m", "--x", "1"]}
    Built([layer({})], settings=settings).saved(folder / "i.tar")
    line = parsed(f"docker run {text}")
    assert line.serve_words(print) == [*SERVE, "m", "--x", "1"]
    assert line.with_command(["V=2", *SERVE, "m", "--y"], print) == shlex.split(f"docker run {changed}")


@needs("skopeo", "umoci")
def test_a_changed_line_keeps_drops_and_hides_variables(folder):
    Built([layer({})], settings={"Entrypoint": SERVE}).saved(folder / "i.tar")
    line = parsed("docker run -e KEPT=1 -ite GONE=1 --env=HF_TOKEN=opensesame -e OWN i.tar m")
    changed = line.with_command(["KEPT=1", "HF_TOKEN=$HF_TOKEN", *SERVE, "m"], print)
    assert shlex.join(changed) == "docker run -e KEPT=1 -e OWN -it -e HF_TOKEN i.tar m"


@needs("skopeo", "umoci")
def test_a_relative_model_a_shells_variables_and_another_program(folder):
    Built([layer({})], settings={"WorkingDir": "/work"}).saved(folder / "i.tar")
    tree(folder, {"here/m/config.json": b"{}"})
    line = parsed("docker run -v ./here:/work i.tar sh -c 'export A=1; B=2 vllm serve m'")
    assert line.serve_words(print) == ["A=1", "B=2", *SERVE, "/work/m"]
    with pytest.raises(InputError, match=r"does not run `vllm serve` in i\.tar, but `sleep 1`"):
        parsed("docker run i.tar sleep 1").serve_words(print)


def test_an_image_is_given_models_and_files_but_no_other_folder(folder):
    snapshot = "hub/snapshots/0"
    files = ["draft/config.json", f"{snapshot}/config.json", "hub/blobs/0", "chat.jinja", "old/results.json", ".ssh/id"]
    tree(folder, dict.fromkeys(files, b""))
    serve = f"""vllm serve {snapshot} --chat-template=chat.jinja --download-dir ~ -sc '{{"model": "./draft"}}'"""
    named = named_in(["--gpuconform-serve", serve, "--gpuconform-baseline=old", "-k", ".ssh/id"], folder)
    seen = {str(mount.target.relative_to(folder)) for mount in named.inputs}
    assert seen == {snapshot, "hub/blobs", "chat.jinja", "draft", "old/results.json"}
    assert not named.needs_hub
    assert named_in(["--gpuconform-model", "acme/model"], folder).needs_hub
