"""The examples of the provider's page. They are here because a cluster takes long to start."""

import shutil

from tests.docs.reader import Reader
from tests.support.images import BUSYBOX
from tests.support.kubernetes.daemons import PROGRAMS
from tests.support.machine import ROOT, kill_wardens


def test_the_page_sets_up_a_namespace_and_runs_a_sandbox(cluster, tmp_path):
    reader = Reader(tmp_path)
    shutil.copytree(ROOT / "deploy", tmp_path / "deploy")
    reader.env["PATH"] += f":{PROGRAMS}"
    reader.env["KUBECONFIG"] = str(cluster.admin_kubeconfig)
    stand_ins = {"sandboxes": "from-the-manual", "python:3.13-slim": BUSYBOX}
    assert "\nhome\n" in reader.follow("docs/providers/kubernetes.md", stand_ins)
    assert not cluster.list("pods", "from-the-manual")
    kill_wardens(tmp_path)
