import secrets

from sandlease import Sandbox, Snapshot
from tests.support.docker import dockerd  # noqa: F401
from tests.support.images import busybox_archive


def test_docker_loads_and_runs_an_exported_snapshot(dockerd, tmp_path):  # noqa: F811
    name = f"export-{secrets.token_hex(4)}"
    setup = "echo kept >/file; ln /file /link; chown app /file; rm /bin/wget"
    with Sandbox.ephemeral(image=busybox_archive(), setup=setup) as box:
        box.snapshot(name)
    Snapshot.export(name, tmp_path / "export.tar")
    Snapshot.delete(name)

    tag = dockerd.cli("load", "--input", tmp_path / "export.tar").split()[-1]
    container = dockerd.run_foreign(tag, "sleep", "600")
    try:
        script = "cat /link; stat -c '%U %h' /file; test ! -e /bin/wget"
        assert dockerd.cli("exec", container, "sh", "-c", script) == "kept\napp 2\n"
    finally:
        dockerd.cli("rm", "--force", container)
        dockerd.cli("rmi", tag)
