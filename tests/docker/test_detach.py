"""`exec -d` beside Docker's own."""

import subprocess

import pytest

from sandlease.api.detach import start_detached


@pytest.mark.parametrize(
    ("program", "cwd"),
    [("true", "/"), ("false", "/"), ("missing", "/"), ("/etc/passwd", "/"), ("true", "/missing")],
)
def test_it_fails_where_docker_does(dockerd, debian, program, cwd):
    exec_ = ["exec", "-d", "-w", cwd, dockerd.container_of(debian), program]
    theirs = subprocess.run(["docker", "--host", dockerd.host, *exec_], capture_output=True)
    assert bool(start_detached(debian, [program], cwd=cwd)) == bool(theirs.returncode)
