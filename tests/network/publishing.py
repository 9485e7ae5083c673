"""Lays out git repositories and package indexes in a folder, for a `Site` to serve."""

import hashlib
import importlib.metadata
import io
import json
import os
import subprocess
import tarfile
import zipfile

from packaging.requirements import Requirement


def publish_repository(folder, name, files):
    work = folder / f"{name}.git"
    work.mkdir()
    for path, text in files.items():
        (work / path).write_text(text)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    for step in (["init"], ["add", "."], [*identity, "commit", "-m", "Start"]):
        subprocess.run(
            ["git", *step],
            cwd=work,
            env={"PATH": os.environ["PATH"]},
            check=True,
            capture_output=True,
        )


def publish_wheel(folder, name, version, files):
    info = f"{name}-{version}.dist-info"
    files = {
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        **files,
    }
    files[f"{info}/RECORD"] = "".join(f"{path},,\n" for path in [*files, f"{info}/RECORD"])
    # A folder's listing is all that the "simple" index format asks for.
    (project := folder / "simple" / name.replace("_", "-")).mkdir(parents=True)
    with zipfile.ZipFile(project / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        for path, content in files.items():
            wheel.writestr(path, content)


def publish_installed(folder, name):
    """Repack a pure-Python package of this environment, and all that it needs."""
    package = importlib.metadata.distribution(name)
    files = {
        str(path): path.read_binary()
        for path in package.files
        if ".." not in path.parts and path.suffix != ".pyc" and path.name != "RECORD"
    }
    publish_wheel(folder, name, package.version, files)
    for need in map(Requirement, package.requires or []):
        if not need.marker or need.marker.evaluate({"extra": ""}):
            publish_installed(folder, need.name.lower())


def publish_npm_package(folder, name, registry, source):
    manifest = {"name": name, "version": "1.0.0"}
    (folder / "npm").mkdir(exist_ok=True)
    with tarfile.open(folder / f"npm/{name}.tgz", "w:gz") as archive:
        for path, text in {"package.json": json.dumps(manifest), "index.js": source}.items():
            entry = tarfile.TarInfo(f"package/{path}")
            entry.size = len(text)
            archive.addfile(entry, io.BytesIO(text.encode()))
    release = {**manifest, "dist": {"tarball": f"{registry}/{name}.tgz"}}
    (folder / "npm" / name).write_text(
        json.dumps({"name": name, "dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0": release}})
    )


def publish_deb(folder, name, text):
    control = (
        f"Package: {name}\nVersion: 1.0\nArchitecture: all\n"
        "Maintainer: test <test@example.com>\nDescription: a test package\n"
    )
    tree = folder / "apt" / name
    (tree / "DEBIAN").mkdir(parents=True, mode=0o755)
    (tree / "DEBIAN/control").write_text(control)
    (tree / f"{name}.txt").write_text(text)
    subprocess.run(["dpkg-deb", "--build", tree], check=True, capture_output=True)
    deb = tree.with_suffix(".deb").read_bytes()
    (folder / "apt/Packages").write_text(
        f"{control}Filename: ./{name}.deb\nSize: {len(deb)}\n"
        f"SHA256: {hashlib.sha256(deb).hexdigest()}\n"
    )
