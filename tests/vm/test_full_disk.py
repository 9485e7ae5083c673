"""A guest whose disk a command fills."""

import dataclasses
import signal

from sandlease import Sandbox


def test_a_full_disk_is_recorded_and_commands_still_take_signals(vm_provider):
    with Sandbox.ephemeral(provider=dataclasses.replace(vm_provider, disk="64MiB")) as box:
        assert box.run("echo No space left on device >&2; exit 1").exit_code == 1
        assert Sandbox.get(box.id).errors == []
        assert box.run("cat /dev/zero >big").exit_code == 1
        errors = Sandbox.get(box.id).errors
        assert [(error.code, error.fatal) for error in errors] == [("DISK_FULL", False)]
        sleeper = box.spawn(["sleep", "600"])
        sleeper.signal(signal.SIGTERM)
        assert sleeper.wait().exit_code == 128 + signal.SIGTERM
