"""A real Kubernetes of two nodes, each in namespaces of its own, joined by a bridge.

The API server is relayed to a loopback port of this machine, so wardens reach it too. The cluster
has no DNS and no storage provisioner, and it doesn't enforce NetworkPolicy.
"""

from tests.support.kubernetes.cluster import RBAC_MANIFEST, Cluster, job_name, pod_name, wait_gently
from tests.support.kubernetes.daemons import NAMESPACE, NODES, SECOND_RUNTIME

__all__ = [
    "NAMESPACE",
    "NODES",
    "RBAC_MANIFEST",
    "SECOND_RUNTIME",
    "Cluster",
    "job_name",
    "pod_name",
    "wait_gently",
]
