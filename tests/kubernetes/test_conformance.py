import contextlib

from sandlease import Sandbox
from sandlease.errors import SandboxGone
from sandlease.testing import ProviderConformance
from tests.support.kubernetes import job_name, wait_gently


def policy_of(cluster, box):
    name = job_name(box)
    (policy,) = cluster.list("networkpolicies", fieldSelector=f"metadata.name={name}")
    selected = policy["spec"]["podSelector"]["matchLabels"]
    assert selected.items() <= cluster.pod_of(box)["metadata"]["labels"].items()
    assert policy["spec"]["policyTypes"] == ["Ingress", "Egress"]
    assert "ingress" not in policy["spec"]
    return policy["spec"].get("egress", [])


class TestKubernetes(ProviderConformance):
    """The test cluster accepts a NetworkPolicy but enforces none, so three checks read it."""

    cleanup_seconds = 90

    def test_the_disk_limit_holds(self, options):
        """The kubelet looks now and then, so the write succeeds and the pod is ended after it."""
        with Sandbox.ephemeral(**options, disk="8MiB") as box:
            with contextlib.suppress(SandboxGone):
                box.run("dd if=/dev/zero of=hog bs=1048576 count=16")
            wait_gently(lambda: Sandbox.get(box.id).status == "failed", "the eviction", 240)
        assert [(e.code, e.fatal) for e in Sandbox.get(box.id).errors] == [("DISK_FULL", True)]

    def test_the_network_is_off_unless_asked(self, cluster, box):
        assert policy_of(cluster, box) == []

    def test_a_public_network_is_given_or_refused(self, cluster, options):
        with Sandbox.ephemeral(**options, network="public") as box:
            public, names = policy_of(cluster, box)
        everywhere = public["to"][0]["ipBlock"]
        assert everywhere["cidr"] == "0.0.0.0/0"
        assert {"10.0.0.0/8", "169.254.0.0/16"} <= set(everywhere["except"])
        assert {port["port"] for port in names["ports"]} == {53}

    def test_an_allow_list_admits_only_what_it_lists(self, cluster, options):
        with Sandbox.ephemeral(**options, network=["192.0.2.1:443", "2001:db8::/32"]) as box:
            assert policy_of(cluster, box) == [
                {
                    "to": [{"ipBlock": {"cidr": "192.0.2.1/32"}}],
                    "ports": [{"protocol": "TCP", "port": 443}],
                },
                {"to": [{"ipBlock": {"cidr": "2001:db8::/32"}}]},
            ]
