"""A pod and one command, by Sandlease and by the bare kr8s client, on the tests' own cluster.

Needs root, .ci/install/kubernetes.sh and kr8s.
"""

import sys
import time
from pathlib import Path

import kr8s
from kr8s.objects import Pod
from measure import medians, report, scratch_home

sys.path.insert(0, str(Path(__file__).parents[1]))

from sandlease import Sandbox
from tests.support.images import BUSYBOX
from tests.support.kubernetes import NAMESPACE, Cluster

ROUNDS = 10
BARE_POD = {
    "metadata": {"generateName": "bare-", "namespace": NAMESPACE},
    "spec": {
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": 1,
        "automountServiceAccountToken": False,
        "containers": [
            {
                "name": "main",
                "image": BUSYBOX,
                "command": ["sh", "-c", "trap exit TERM; sleep 600 & wait"],
            }
        ],
    },
}


def main(cluster):
    provider = cluster.provider()
    api = kr8s.api(kubeconfig=str(cluster.admin_kubeconfig))
    boxes, pods = [], []

    def ours():
        boxes.append(Sandbox.create(provider=provider))
        boxes[-1].run(["true"], check=True)

    def bare():
        pods.append(Pod(BARE_POD, api=api))
        pods[-1].create()
        pods[-1].wait("condition=Ready")
        pods[-1].exec(["true"])

    def remove_bare():
        pod = pods.pop()
        pod.delete()
        while pod.exists():
            time.sleep(0.02)

    start = medians(ROUNDS, warm_up=1, ours=ours, bare=bare)
    report("kubernetes: create, first command", start["ours"], "kr8s", start["bare"], "1.25x")
    run = medians(30, ours=lambda: boxes[0].run(["true"]), bare=lambda: pods[0].exec(["true"]))
    report("kubernetes: a command", run["ours"], "kr8s exec", run["bare"])
    end = medians(ROUNDS, warm_up=1, ours=lambda: boxes.pop().destroy(), bare=remove_bare)
    report("kubernetes: destroy, until gone", end["ours"], "kr8s delete", end["bare"])


if __name__ == "__main__":
    with Cluster() as running, scratch_home():
        main(running)
