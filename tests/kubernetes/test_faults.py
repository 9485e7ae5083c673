"""Each way for a pod to die gets its own entry in the history, and never an exit code."""

import pytest

from sandlease import Sandbox
from sandlease.errors import SandboxGone
from tests.support.kubernetes import job_name, pod_name, wait_gently

HOG = "head -c 300000000 /dev/zero | tail -n 1"


def cause_of_death(box):
    """Nobody touches the sandbox, so only the warden's watch can have noticed."""
    wait_gently(lambda: Sandbox.get(box.id).status == "failed", "the record's failure")
    (fatal,) = (entry for entry in Sandbox.get(box.id).errors if entry.fatal)
    return fatal


def test_a_pod_over_its_memory_limit(provider):
    with Sandbox.ephemeral(provider=provider, memory="64MiB", cpus=1) as box:
        # This kernel picks one victim. With cgroup v2, the kubelet makes it take the whole pod.
        with pytest.raises(SandboxGone):
            box.run(f"({HOG}); echo 1000 >/proc/1/oom_score_adj; ({HOG}); sleep 600", timeout=120)
        assert cause_of_death(box).code == "OUT_OF_MEMORY"


def test_a_main_process_that_exits(provider):
    with Sandbox.ephemeral(provider=provider) as box:
        with pytest.raises(SandboxGone) as gone:
            box.run("kill 1; sleep 600", timeout=120)
        assert gone.value.cause.code == cause_of_death(box).code == "VM_EXITED"


def test_an_evicted_pod_is_not_replaced(cluster, provider):
    with Sandbox.ephemeral(provider=provider) as box:
        pod, job = pod_name(box), job_name(box)
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}}
        cluster.call("POST", f"pods/{pod}/eviction", eviction)
        assert cause_of_death(box).code == "EVICTED"

        def job_has_failed():
            conditions = cluster.call("GET", f"jobs/{job}")["status"].get("conditions", ())
            return any(condition["type"] == "Failed" for condition in conditions)

        wait_gently(job_has_failed, "the Job's end")
        pods = cluster.list("pods", labelSelector=f"sandlease/key={job}")
        assert {each["metadata"]["name"] for each in pods} <= {pod}


def test_a_deleted_pod_is_noticed_although_the_watch_broke(cluster, provider):
    with Sandbox.ephemeral(provider=provider) as box:
        pod = pod_name(box)
        cluster.relay.cut()
        cluster.call("DELETE", f"pods/{pod}")
        assert cause_of_death(box).code == "SANDBOX_LOST"


def test_a_pod_on_a_lost_node(cluster):
    unreachable = {"key": "node.kubernetes.io/unreachable", "effect": "NoExecute"}
    provider = cluster.provider(
        node_selector={"kubernetes.io/hostname": "node-2"},
        tolerations=[unreachable | {"operator": "Exists", "tolerationSeconds": 2}],
    )
    with Sandbox.ephemeral(provider=provider) as box:
        with cluster.kubelet_stopped("node-2"):
            fatal = cause_of_death(box)
        assert fatal.code == "NODE_LOST"
        assert "node-2" in fatal.message
        assert {entry.code for entry in Sandbox.get(box.id).errors} == {"NODE_LOST"}
