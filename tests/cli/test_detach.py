"""`exec -d` fails where `docker exec -d` does, and only there."""

import pytest

from sandlease import Sandbox
from tests.cli.test_cli import sandlease
from tests.support.images import busybox_archive
from tests.support.machine import running, sleeper
from tests.support.waiting import wait_until


@pytest.fixture(scope="module")
def box():
    with Sandbox.ephemeral() as box:
        yield box


@pytest.mark.parametrize(
    ("flags", "program", "code", "named"),
    [
        ([], "no-such-program", 127, "no-such-program"),
        ([], "cd", 127, "cd"),
        (["-e", "PATH=/nowhere"], "true", 127, "true"),
        ([], "/tmp", 126, "/tmp"),
        (["-w", "/no/such/folder"], "true", 126, "/no/such/folder"),
        (["-u", "no-such-user"], "true", 125, "no-such-user"),
    ],
)
def test_a_command_that_cant_start(box, flags, program, code, named):
    assert named in sandlease("exec", "-d", *flags, box.id, program, code=code).stderr


def test_a_command_that_starts_is_left_running(box):
    sandlease("exec", "-d", box.id, "false")
    sandlease("exec", "-d", box.id, *(command := sleeper()))
    wait_until(lambda: running(command), "the command to run")


def test_in_an_image_with_no_shell():
    with Sandbox.ephemeral(image=busybox_archive()) as box:
        box.files.remove("/bin/sh")
        sandlease("exec", "-d", box.id, "no-such-program", code=127)
        sandlease("exec", "-d", box.id, "sleep", "600")
