"""What a load leaves behind when its program is killed."""

from sandlease import Sandbox
from tests.support.images import busybox_layer, layer, write_archive
from tests.support.machine import Program

KILLED_AS_IT_UPLOADS = """
from sandlease.providers.docker.engine import Engine
Engine.follow = lambda *_, **__: os.kill(os.getpid(), signal.SIGKILL)
Sandbox.create(provider="docker", image=sys.argv[1])
"""


def test_the_next_load_removes_the_copy_that_a_killed_one_left(dockerd, home, tmp_path):
    archive = write_archive(tmp_path / "cut.tar", [busybox_layer(), layer({"cut": "short"})])
    env = dockerd.environment() | {"TMPDIR": str(tmp_path)}
    with Program(KILLED_AS_IT_UPLOADS, archive, **env) as owner:
        assert owner.wait() == -9
    assert list(tmp_path.rglob("image.tar"))
    with Sandbox.ephemeral(provider=dockerd.provider(), image=archive) as box:
        assert box.files.read_text("/cut") == "short"
    assert list(tmp_path.rglob("image.tar")) == []
