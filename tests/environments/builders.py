"""Small images of the tests' own making, in each form that --image takes, and a registry on loopback."""

import contextlib
import gzip
import hashlib
import io
import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from tests.audit.build import library, module, tree
from tests.stacks import Run, user_environment

PYTHON = "python{}.{}".format(*sys.version_info)
SITE = f"opt/venv/lib/{PYTHON}/site-packages"
OCI = "application/vnd.oci.image"
_NOT_NEEDED = shutil.ignore_patterns("site-packages", "test", "config-*", "__pycache__", "idlelib", "ensurepip", "_tk*")


def needs(*programs):
    missing = [program for program in programs if not shutil.which(program)]
    return pytest.mark.skipif(bool(missing), reason=f"needs {', '.join(missing)}")


def gpuconform(folder, *arguments, **env):
    command = [sys.executable, "-m", "pytest_gpuconform", *map(str, arguments)]
    done = subprocess.run(command, cwd=folder, env=user_environment(**env), capture_output=True, text=True)
    return Run(done.returncode, done.stdout + done.stderr, Path(folder))


def package(name, version, files=()):
    record = {f"{SITE}/{name}-{version}.dist-info/METADATA": f"Name: {name}\nVersion: {version}\n".encode()}
    return record | {f"{SITE}/{name}/{path}": data for path, data in {"__init__.py": b"", **dict(files)}.items()}


def small_vllm(targets="sm_80", version="1.0", machine=62):
    return package("vllm", version, {"_C.abi3.so": library(module(targets), machine=machine)})


def layer(files):
    """From a folder, or from contents by path. A Path stands for a link to it."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as tar:
        for path in sorted(files.iterdir()) if isinstance(files, Path) else ():
            tar.add(path, path.name)
        for name, data in () if isinstance(files, Path) else files.items():
            member = tarfile.TarInfo(name)
            if isinstance(data, Path):
                member.type, member.linkname, data = tarfile.SYMTYPE, str(data), b""
            member.size = len(data)
            tar.addfile(member, io.BytesIO(data))
    return buffer.getvalue()


def digest_of(data):
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


@dataclass
class Built:
    layers: list
    architecture: str = "amd64"
    settings: dict = field(default_factory=lambda: {"Env": ["PATH=/opt/venv/bin:/usr/bin"]})

    @property
    def config(self):
        rootfs = {"type": "layers", "diff_ids": list(map(digest_of, self.layers))}
        facts = {"architecture": self.architecture, "os": "linux", "config": self.settings, "rootfs": rootfs}
        return json.dumps(facts).encode()

    def saved(self, path, compressed=""):
        """As `docker save` writes it."""
        stored = map(gzip.compress, self.layers) if compressed == "layers" else self.layers
        files = {f"{number}/layer.tar": data for number, data in enumerate(stored)}
        manifest = [{"Config": "config.json", "RepoTags": ["saved:1"], "Layers": list(files)}]
        whole = layer(files | {"config.json": self.config, "manifest.json": json.dumps(manifest).encode()})
        path.write_bytes(gzip.compress(whole, 1) if compressed == "whole" else whole)
        return path

    def publish(self, blobs):
        """Adds its parts to `blobs`, and returns the descriptor of its manifest."""
        layers = [described(blobs, gzip.compress(data, 1, mtime=0), "layer.v1.tar+gzip") for data in self.layers]
        manifest = {"config": described(blobs, self.config, "config.v1+json"), "layers": layers}
        platform = {"platform": {"os": "linux", "architecture": self.architecture}}
        return document(blobs, manifest, "manifest") | platform


def described(blobs, data, kind):
    blobs[digest_of(data)] = data
    return {"mediaType": f"{OCI}.{kind}", "digest": digest_of(data), "size": len(data)}


def document(blobs, fields, kind):
    whole = {"schemaVersion": 2, "mediaType": f"{OCI}.{kind}.v1+json", **fields}
    return described(blobs, json.dumps(whole).encode(), f"{kind}.v1+json")


def top_of(blobs, images):
    manifests = [image.publish(blobs) for image in images]
    return manifests[0] if len(manifests) == 1 else document(blobs, {"manifests": manifests}, "index")


def layout(folder, *images):
    blobs = {}
    top = top_of(blobs, images) | {"annotations": {"org.opencontainers.image.ref.name": "v1"}}
    files = {f"blobs/{digest.replace(':', '/')}": data for digest, data in blobs.items()}
    files["index.json"] = json.dumps({"schemaVersion": 2, "manifests": [top]}).encode()
    tree(folder, files | {"oci-layout": b'{"imageLayoutVersion": "1.0.0"}'})
    return folder


class Registry(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Pulls)
        self.blobs, self.tags, self.asked, self.withheld = {}, {}, [], set()

    def push(self, tag, *images):
        self.tags[tag] = top_of(self.blobs, images)["digest"]
        return f"127.0.0.1:{self.server_port}/acme/vllm:{tag}"


class _Pulls(BaseHTTPRequestHandler):
    def do_GET(self):
        name = self.path.rpartition("/")[2]
        self.server.asked.append(name)
        data = b"{}" if self.path == "/v2/" else self.server.blobs.get(self.server.tags.get(name, name))
        self.send_response(404 if data is None else 200)
        data = data or b'{"errors": [{"code": "MANIFEST_UNKNOWN", "message": "manifest unknown"}]}'
        self.send_header("Content-Type", json.loads(data).get("mediaType", "") if "/manifests/" in self.path else "")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        if name in self.server.withheld:
            threading.Event().wait(0.5)  # The other layers arrive meanwhile.
            data = bytes(len(data))
        self.wfile.write(data)

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def registry():
    with Registry() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def python_root(root, program=None, stdlib=None, libraries=None):
    """A root with Python (by default this one) in /usr/local, an empty /opt/venv, and no other program."""
    program = program or Path(sys.executable).resolve()
    shutil.copytree(stdlib or sysconfig.get_path("stdlib"), root / "usr/local/lib" / PYTHON, ignore=_NOT_NEEDED)
    tree(root, {"opt/venv/pyvenv.cfg": b"home = /usr/local/bin\ninclude-system-site-packages = false\n"})
    for folder in ("usr/lib", "usr/local/bin", "opt/venv/bin", SITE):
        (root / folder).mkdir(parents=True, exist_ok=True)
    shutil.copy(program, root / "usr/local/bin/python3")
    for file in libraries or linked_by(program, *(root / "usr/local/lib" / PYTHON).glob("lib-dynload/*.so")):
        shutil.copy(file, root / "usr/lib")
    for name, target in {
        "lib": "usr/lib",
        "lib64": "/usr/lib",
        "opt/venv/bin/python": "/usr/local/bin/python3",
    }.items():
        (root / name).symlink_to(target)
    return root


def linked_by(*programs):
    """With the parts of the C library that wheels count on."""
    folders = os.pathsep.join([f"{sys.base_prefix}/lib", os.environ.get("LD_LIBRARY_PATH", "")])
    listing = subprocess.run(["ldd", *programs], capture_output=True, text=True, env={"LD_LIBRARY_PATH": folders})
    found = {Path(path) for path in re.findall(r"(/\S+) \(0x", listing.stdout)}
    system = next(path.parent for path in found if path.name == "libc.so.6")
    others = ("libdl.so.2", "libpthread.so.0", "librt.so.1", "libutil.so.1", "libgcc_s.so.1", "libstdc++.so.6")
    return sorted(found | {system / name for name in others})
