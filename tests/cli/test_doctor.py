"""`doctor` never prints `ok` beside something that is unavailable."""

import os
import re
import subprocess

from tests.cli.test_cli import CLI
from tests.support.server import Server
from tests.support.users import ordinary_user


def marks(done):
    return {
        name: mark for mark, name in re.findall(r"(?m)^(\w+) +((?:\w+: )?[\w ]+):", done.stdout)
    }


def test_what_sandboxes_run_without_is_a_warning_with_its_fix():
    with ordinary_user() as user:
        done = user.run(*CLI, "doctor", "--provider", "local")
    assert (done.returncode, marks(done)["local: several users"]) == (0, "warn")
    assert re.search("fix: .*/etc/subuid", done.stdout)
    assert not re.search("(?m)^ok.*unavailable", done.stdout)


def test_a_server_whose_engine_is_down(home, tmp_path):
    (socket := tmp_path / "docker.sock").touch()
    engine = {"SANDLEASE_PROVIDER": "docker", "SANDLEASE_DOCKER_HOST": f"unix://{socket}"}
    with Server(tmp_path, env=engine) as server:
        remote = server.provider()
        client = {"SANDLEASE_REMOTE_URL": remote.url, "SANDLEASE_REMOTE_TOKEN": remote.token}
        doctor = [*CLI, "doctor", "--provider", "remote"]
        done = subprocess.run(doctor, env=os.environ | client, capture_output=True, text=True)
    assert "none of its providers works" in done.stdout
    assert not re.search("(?m)^ok +remote", done.stdout)
