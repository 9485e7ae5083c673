"""A hopeless create fails long before `create_timeout`, says why, and leaves nothing."""

import pytest

from sandlease import Sandbox
from sandlease.errors import (
    ImageRefused,
    NoProviderAvailable,
    ProviderUnavailable,
    QuotaExceeded,
    Unsupported,
)
from tests.support import images
from tests.support.kubernetes import wait_gently
from tests.support.registry import Registry


@pytest.fixture
def refusal(cluster, request):
    def create(kind, message, settings=None, **spec):
        # Waiting this time-out out would take longer than pytest gives a test.
        provider = cluster.provider(create_timeout=3600, **settings or {})
        namespace = provider.scope().rpartition(" ")[2]
        before = cluster.everything(namespace)
        labels = {"test": request.node.name}
        with pytest.raises(NoProviderAvailable, match=message) as failure:
            Sandbox.create(provider=provider, labels=labels, env={"A": "b"}, **spec)
        error = failure.value.reasons["kubernetes"]
        assert type(error) is kind
        wait_gently(lambda: cluster.everything(namespace) <= before, "the clean-up")
        (info,) = Sandbox.list(labels=labels, status=["deleting", "deleted"])
        history = [(entry.code, entry.message) for entry in Sandbox.get(info.id).errors]
        assert (error.code, f"kubernetes: {error}") in history

    return create


def test_a_network_needs_the_word_that_policies_are_enforced(refusal):
    refusal(Unsupported, "enforces_network_policy = true", {"enforces_network_policy": False})


def test_a_host_name_is_no_rule(refusal):
    refusal(Unsupported, "example.com:443.*no host names", network=["example.com:443"])


def test_isolation_needs_a_runtime_class(refusal):
    refusal(Unsupported, "runtime_classes", {"runtime_classes": {"gvisor": "x"}}, isolation="vm")


def test_a_runtime_class_that_the_cluster_lacks(refusal):
    settings = {"runtime_classes": {"gvisor": "absent"}}
    refusal(Unsupported, 'RuntimeClass "absent" not found', settings, isolation="gvisor")


def test_a_runtime_that_the_node_lacks(cluster, refusal):
    cluster.call("POST", "runtimeclasses", {"metadata": {"name": "kata"}, "handler": "kata"})
    refusal(
        Unsupported, "lacks the pod's runtime", {"runtime_classes": {"vm": "kata"}}, isolation="vm"
    )


def test_a_pod_that_fits_no_node(refusal):
    refusal(QuotaExceeded, "unschedulable.*Insufficient memory", memory="100TiB")


def test_a_selector_that_matches_no_node(refusal):
    refusal(ProviderUnavailable, "unschedulable.*selector", {"node_selector": {"no": "such"}})


def test_waiting_for_nodes_lasts_until_the_time_out(cluster):
    provider = cluster.provider(node_selector={"no": "such"}, wait_for_nodes=True, create_timeout=5)
    with pytest.raises(NoProviderAvailable, match="create_timeout"):
        Sandbox.create(provider=provider)


def test_a_namespace_over_its_quota(cluster, refusal):
    kubeconfig = str(cluster.add_namespace("full"))
    quota = {"metadata": {"name": "none"}, "spec": {"hard": {"pods": "0"}}}
    cluster.call("POST", "resourcequotas", quota, "full")
    wait_gently(lambda: cluster.list("resourcequotas", "full")[0]["status"], "the quota's count")
    refusal(QuotaExceeded, "exceeded quota", {"kubeconfig": kubeconfig})


def test_an_image_that_the_registry_lacks(cluster, refusal, tmp_path):
    settings = {"node_selector": {"kubernetes.io/hostname": "node-1"}}
    with cluster.serving("node-1", Registry(tmp_path)) as registry:
        name = f"{registry.address}/no/such:image"
        refusal(ImageRefused, "couldn't pull", settings, image=name)


def test_an_image_without_a_shell(cluster, refusal):
    cluster.load_image(images.one_binary_archive())
    refusal(ImageRefused, "lacks /bin/sh", image=images.ONE_BINARY)


def test_a_user_that_the_image_lacks(refusal):
    refusal(Unsupported, "no user stranger", user="stranger")
