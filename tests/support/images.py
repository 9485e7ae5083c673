"""Test images, made here because tests reach no registry but their own.

Archives are laid out as Docker 25 saves them: an OCI layout that also has `manifest.json`.
"""

import contextlib
import functools
import gzip
import hashlib
import io
import json
import os
import platform
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from tests.support.cache import CACHE
from tests.support.requirements import require, require_programs

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

BUSYBOX = "localhost/sandlease-busybox:test"
ONE_BINARY = "localhost/sandlease-one-binary:test"
DEBIAN = "localhost/sandlease-debian:test"

NATIVE = {"x86_64": "amd64", "aarch64": "arm64"}.get(platform.machine(), platform.machine())
PATH = "PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
COMPRESS = {
    "": lambda data: data,
    "gzip": functools.partial(gzip.compress, compresslevel=1, mtime=0),
    "zstd": zstd.compress,
}
MANIFEST = "application/vnd.oci.image.manifest.v1+json"
INDEX = "application/vnd.oci.image.index.v1+json"

_CACHE = CACHE / "images"


def entry(kind, data=b"", **fields):
    """Any tar entry. `fields` are attributes of `tarfile.TarInfo`."""
    return {"type": kind, "size": len(data), "mtime": 1_700_000_000, **fields}, data


def file(data="", mode=0o644, **fields):
    data = data.encode() if isinstance(data, str) else data
    return entry(tarfile.REGTYPE, data, mode=mode, **fields)


def folder(mode=0o755, **fields):
    return entry(tarfile.DIRTYPE, mode=mode, **fields)


def symlink(target):
    return entry(tarfile.SYMTYPE, linkname=target, mode=0o777)


def hard_link(target):
    return entry(tarfile.LNKTYPE, linkname=target)


def layer(entries):
    """A tar from paths and their contents: text, bytes, an entry, or None for a folder."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as tar:
        for name, content in entries.items() if isinstance(entries, dict) else entries:
            if not isinstance(content, tuple):
                content = folder() if content is None else file(content)
            info = tarfile.TarInfo(name)
            for field, value in content[0].items():
                setattr(info, field, value)
            tar.addfile(info, io.BytesIO(content[1]))
    return buffer.getvalue()


def digest(data):
    return "sha256:" + hashlib.sha256(data).hexdigest()


def blob_path(descriptor):
    return "blobs/" + descriptor["digest"].replace(":", "/")


def add_blob(files, media_type, content):
    """Put bytes or JSON among an archive's `files`, and return its descriptor."""
    data = content if isinstance(content, bytes) else json.dumps(content).encode()
    descriptor = {"mediaType": media_type, "digest": digest(data), "size": len(data)}
    files[blob_path(descriptor)] = data
    return descriptor


def add_image(files, layers, *, compression="", architecture=NATIVE, diff_ids=None, **config):
    """Add an image's blobs, and return its manifest's descriptor. `config` is `Env=[...]` etc."""
    target = {"architecture": architecture, "os": "linux"}
    document = {
        **target,
        "created": "2024-01-01T00:00:00Z",
        "config": {"Env": [PATH], "Cmd": ["sh"], **config},
        "rootfs": {"type": "layers", "diff_ids": diff_ids or [digest(tar) for tar in layers]},
        "history": [{"created": "2024-01-01T00:00:00Z"} for _ in layers],
    }
    layer_type = "application/vnd.oci.image.layer.v1.tar" + (compression and f"+{compression}")
    manifest = {
        "schemaVersion": 2,
        "mediaType": MANIFEST,
        "config": add_blob(files, "application/vnd.oci.image.config.v1+json", document),
        "layers": [add_blob(files, layer_type, COMPRESS[compression](tar)) for tar in layers],
    }
    return add_blob(files, MANIFEST, manifest) | {"platform": target}


def add_index(files, descriptors):
    """Make `files` an OCI layout of these manifests."""
    files["oci-layout"] = b'{"imageLayoutVersion": "1.0.0"}'
    index = {"schemaVersion": 2, "mediaType": INDEX, "manifests": descriptors}
    files["index.json"] = json.dumps(index).encode()


def archive_files(layers, *, tag="localhost/test:latest", **options):
    """An archive's contents by path. `options` are those of `add_image`."""
    files = {}
    descriptor = add_image(files, layers, **options)
    names = {"io.containerd.image.name": tag, "org.opencontainers.image.ref.name": tag}
    add_index(files, [descriptor | {"annotations": names}])
    manifest = json.loads(files[blob_path(descriptor)])
    saved = {
        "Config": blob_path(manifest["config"]),
        "RepoTags": [tag],
        "Layers": [blob_path(each) for each in manifest["layers"]],
    }
    files["manifest.json"] = json.dumps([saved]).encode()
    return files


def write_archive(path, layers, **options):
    """Write an archive of `layers`, lowest first. `options` are those of `archive_files`."""
    Path(path).write_bytes(layer(archive_files(layers, **options)))
    return Path(path)


def _busybox():
    require_programs("busybox")
    program = Path(shutil.which("busybox")).read_bytes()
    require(b"/ld-linux" not in program[:4096], "needs a static BusyBox (busybox-static)")
    return file(program, mode=0o755)


@functools.cache
def busybox_layer():
    entries = dict.fromkeys(["bin", "dev", "etc", "home", "proc", "sys", "usr", "usr/bin", "var"])
    entries |= {
        "bin/busybox": _busybox(),
        "usr/bin/env": symlink("/bin/busybox"),
        "tmp": folder(0o1777),
        "root": folder(0o700),
        "home/app": folder(uid=1000, gid=1000),
        "etc/passwd": "root:x:0:0:root:/root:/bin/sh\n"
        "app:x:1000:1000:app:/home/app:/bin/sh\n"
        "nobody:x:65534:65534:nobody:/:/bin/false\n",
        "etc/group": "root:x:0:\napp:x:1000:\nnogroup:x:65534:\n",
    }
    for applet in subprocess.check_output(["busybox", "--list"], text=True).split():
        entries.setdefault(f"bin/{applet}", symlink("busybox"))
    return layer(entries)


def _cached(name, make_layer, **options):
    """Raise the number in `name` whenever what it holds changes."""
    shared = _CACHE / name
    if shared.exists():
        return shared
    try:
        _CACHE.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=_CACHE).close()
        path = shared
    except PermissionError:
        path = _CACHE.parent.with_name(f"{_CACHE.parent.name}-{os.getuid()}") / name
        path.parent.mkdir(exist_ok=True)
    if not path.exists():
        partial = write_archive(path.with_suffix(f".{os.getpid()}"), [make_layer()], **options)
        partial.chmod(0o644)
        # The first to finish wins, so that no worker's archive changes while it is read.
        with contextlib.suppress(FileExistsError):
            path.hardlink_to(partial)
        partial.unlink()
    return path


def busybox_archive():
    """A static BusyBox, with the users root, app (1000) and nobody."""
    return _cached("busybox-1.tar", busybox_layer, tag=BUSYBOX)


def one_binary_archive():
    """Nothing but `/busybox`: no shell, no `/etc`, no `/tmp`."""
    return _cached(
        "one-binary-1.tar", lambda: layer({"busybox": _busybox()}), tag=ONE_BINARY, Cmd=["/busybox"]
    )


def debian_archive():
    """Debian 12 with Python, pip, git, bash, curl, procps, sudo and the user app (1000)."""
    rootfs = _CACHE / "debian-rootfs-2.tar"
    require(rootfs.exists(), "needs the Debian image that .ci/install/images.sh makes")
    return _cached("debian-2.tar", rootfs.read_bytes, tag=DEBIAN, Cmd=["bash"])
