"""Chains that begin with kubernetes. Each has a home of its own, which remembers no outage."""

import os

import pytest

from sandlease import Sandbox
from sandlease.errors import CleanupFailed, ProviderUnavailable
from tests.support import images
from tests.support.docker import running_dockerd
from tests.support.kubernetes import wait_gently
from tests.support.vm import vm_provider  # noqa: F401


def test_an_archive_is_refused_here_and_served_by_vm(provider, vm_provider, home):  # noqa: F811
    with Sandbox.ephemeral(provider=[provider, vm_provider], image=images.busybox_archive()) as box:
        assert box.provider == "vm"
        assert box.run(["uname", "-r"], check=True).stdout.strip() != os.uname().release
        (refusal,) = Sandbox.get(box.id).errors
        assert (refusal.code, refusal.fatal) == ("IMAGE_REFUSED", False)
        assert "kubernetes" in refusal.message


def test_with_the_cluster_stopped_docker_serves_and_no_pod_is_given_up(cluster, provider, home):
    with running_dockerd() as dockerd:
        options = {"provider": [provider, dockerd.provider()], "image": images.BUSYBOX}
        earlier = Sandbox.create(**options)
        assert earlier.provider == "kubernetes"
        with cluster.api_server_stopped():
            with Sandbox.ephemeral(**options) as box:
                assert box.provider == "docker"
                assert box.run("echo served").stdout == "served\n"
                assert [entry.code for entry in box.errors] == ["PROVIDER_UNAVAILABLE"]
            with pytest.raises(ProviderUnavailable, match="can't reach the cluster"):
                earlier.run(["true"])

        # The cluster's own parts take a while to find their API server again.
        wait_gently(lambda: works(earlier.run, ["true"], check=True), "a command after the outage")
        assert not any(entry.fatal for entry in Sandbox.get(earlier.id).errors)
        wait_gently(lambda: works(earlier.destroy), "the sandbox's removal")


def works(call, *arguments, **options):
    try:
        call(*arguments, **options)
    except (CleanupFailed, ProviderUnavailable):
        return False
    return True
