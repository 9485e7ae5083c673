from sandlease import Pool
from tests.support.kubernetes import NODES, wait_gently


def test_a_pool_spreads_over_both_nodes_and_refills_after_one_is_emptied(cluster, provider):
    def running():
        """Each live pod's node, by the pod's name."""
        return {
            pod["metadata"]["name"]: pod["spec"]["nodeName"]
            for pod in cluster.list("pods", fieldSelector="status.phase=Running")
            if "deletionTimestamp" not in pod["metadata"]
        }

    def full(without=()):
        if Pool.get("twenty").info.ready < 20:
            return None
        pods = running()
        return pods if len(pods) == 20 and not pods.keys() & set(without) else None

    requests_before = len(cluster.requests())
    pool = Pool.apply("twenty", size=20, provider=provider)
    try:
        first = wait_gently(full, "a full pool", 280)
        assert all(list(first.values()).count(node) >= 5 for node in NODES)
        watches = [r for r in cluster.requests()[requests_before:] if r["verb"] == "watch"]
        assert len(watches) < 10

        lost = [name for name, node in first.items() if node == "node-2"]
        cluster.call("DELETE", "pods", fieldSelector="spec.nodeName=node-2")
        second = wait_gently(lambda: full(without=lost), "the refill", 280)
        assert first.keys() - set(lost) < second.keys()
        with pool.claim(timeout=60) as box:
            assert box.run(["hostname"]).stdout.strip() in second
    finally:
        pool.delete(force=True)
    wait_gently(lambda: not cluster.everything(), "the removal of the pool")
