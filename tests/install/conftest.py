"""Installs the project as its users do. Dependencies come from .ci/install/wheels.sh."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.support.cache import CACHE
from tests.support.machine import ROOT
from tests.support.requirements import require, require_modules, require_programs, require_root

PYTHONS = {"3.11": Path("/usr/bin/python3.11"), "3.13": CACHE / "python-3.13/bin/python"}
WHEELS = CACHE / "wheels"


@pytest.fixture(scope="package")
def wheel(tmp_path_factory):
    require_modules("hatchling")
    folder = tmp_path_factory.mktemp("dist")
    build = ["build", "--target", "wheel", "--directory", folder]
    subprocess.run([sys.executable, "-m", "hatchling", *build], cwd=ROOT, check=True)
    (built,) = folder.glob("*.whl")
    return built


@pytest.fixture(scope="package")
def git_url(tmp_path_factory):
    """A repository of the checkout as it is now, with the changes that aren't committed yet."""
    require_programs("git")
    repository = tmp_path_factory.mktemp("git") / "sandlease.git"
    env = {"PATH": os.environ["PATH"]}
    subprocess.run(["git", "init", "--quiet", "--bare", repository], env=env, check=True)
    git = ["git", "--git-dir", repository, "--work-tree", ROOT]
    git += ["-c", "user.name=Tester", "-c", "user.email=tester@example.com"]
    for action in (["add", "--all"], ["commit", "--quiet", "--message", "The checkout"]):
        subprocess.run([*git, *action], cwd=ROOT, env=env, check=True)
    return f"git+{repository.as_uri()}"


@pytest.fixture(scope="package", params=PYTHONS)
def version(request):
    require(PYTHONS[request.param].exists(), f"needs {PYTHONS[request.param]}, which .ci/run gets")
    return request.param


@pytest.fixture(scope="package", params=["wheel", "git_url"])
def environment(request, version, tmp_path_factory):
    """A virtual environment that anyone can read, with the project and none of its extras."""
    require_root()
    require_modules("uv")
    require(WHEELS.is_dir(), "needs the wheels from .ci/install/wheels.sh")
    source = request.getfixturevalue(request.param)
    uv = [sys.executable, "-m", "uv", "--quiet", "--no-config"]
    uv += ["--cache-dir", tmp_path_factory.getbasetemp() / "uv-cache"]
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        os.chmod(folder, 0o755)
        for action in (
            ["venv", "--python", PYTHONS[version], folder],
            ["pip", "install", "--python", folder, "--no-index", "--find-links", WHEELS, source],
        ):
            subprocess.run([*uv, *action], check=True, umask=0o022)
        yield Path(folder)
