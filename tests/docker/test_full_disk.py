"""An engine whose disk a command fills."""

from sandlease import Sandbox
from tests.support.docker import running_dockerd
from tests.support.images import BUSYBOX


def test_a_full_disk_is_recorded_once_and_a_commands_word_alone_is_not():
    # This is a tmpfs of the engine's own namespace.
    with running_dockerd(**{"data-root": "/dev/shm/data"}) as engine:
        engine.namespaces.sh("mount -o remount,size=48m /dev/shm")
        with Sandbox.ephemeral(provider=engine.provider(), image=BUSYBOX) as box:
            assert box.run("echo No space left on device >&2; exit 1").exit_code == 1
            assert Sandbox.get(box.id).errors == []
            for name in ("big", "bigger"):
                assert box.run(f"cat /dev/zero >{name}").exit_code == 1
            errors = Sandbox.get(box.id).errors
            assert [(error.code, error.fatal) for error in errors] == [("DISK_FULL", False)]
            assert box.run("rm big bigger && echo room >file").exit_code == 0
        assert not engine.containers()
