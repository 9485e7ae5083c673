"""A server in front of a cluster."""

import pytest

from sandlease import Pool, Sandbox, Unsupported
from sandlease.testing.guest import ECHO_SERVER
from tests.support.kubernetes import wait_gently
from tests.support.server import Server


def test_a_program_runs_on_a_cluster_through_a_server(cluster, tmp_path):
    before = cluster.everything()
    with Server(tmp_path, "--provider", "kubernetes", env=cluster.environment()) as server:
        provider = server.provider()
        pool = Pool.apply("ci", provider=provider, size=0, setup="echo warm >state")
        with Sandbox.ephemeral(provider=provider) as box, pool.claim() as claimed:
            assert cluster.pod_of(box)["status"]["phase"] == "Running"
            box.files.write("data", bytes(range(256)))
            assert (
                box.run(["cat", "data", "-"], input=b"!").stdout_bytes == bytes(range(256)) + b"!"
            )
            assert box.run("exit 3").exit_code == 3
            with pytest.raises(FileNotFoundError):
                claimed.files.read_bytes("data")
            assert claimed.files.read_text("state") == "warm\n"
            box.spawn(ECHO_SERVER, env={"PORT": "8000"}).wait_for_port(8000)
            with pytest.raises(Unsupported, match="kubernetes provider doesn't offer pause"):
                box.pause()
        pool.delete()
        wait_gently(lambda: cluster.everything() <= before, "the pods' end")
