"""Finding the cluster. Nothing here connects to one."""

import os
import subprocess
import sys

import pytest

from sandlease.errors import InvalidSettings, Unsupported
from sandlease.providers.kubernetes import KubernetesProvider
from tests.support.requirements import require_modules

require_modules("yaml", "aiohttp")

KUBECONFIG = """\
current-context: work
clusters:
  - name: one
    cluster: {server: "https://one.example.com:6443/"}
  - name: two
    cluster: {server: "https://two.example.com"}
contexts:
  - name: work
    context: {cluster: one, user: me, namespace: team}
  - name: play
    context: {cluster: two, user: me}

users:
  - name: me
    user: {token: not-for-messages}
"""


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "config"))
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    (tmp_path / "config").write_text(KUBECONFIG)
    return tmp_path / "config"


def scope(**settings):
    return KubernetesProvider(**settings).scope()


def test_the_scope_is_the_cluster_and_the_namespace(path):
    assert scope() == "https://one.example.com:6443 namespace team"
    assert scope(context="play") == "https://two.example.com namespace default"
    assert scope(namespace="other") == "https://one.example.com:6443 namespace other"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(path, encoding):
    clean = scope()
    path.write_bytes(KUBECONFIG.replace("\n", "\r\n").encode(encoding))
    assert scope() == clean


def test_the_first_of_several_files_wins_and_missing_ones_are_skipped(path, monkeypatch):
    first = path.with_name("first")
    first.write_text("clusters: [{name: one, cluster: {server: first.example.com}}]\nusers:\n")
    monkeypatch.setenv("KUBECONFIG", os.pathsep.join([f"{path}.missing", str(first), str(path)]))
    assert scope() == "https://first.example.com namespace team"


def test_a_provider_stays_with_its_cluster_when_the_current_context_changes(path):
    provider = KubernetesProvider()
    before = provider.scope()
    path.write_text(KUBECONFIG.replace("current-context: work", "current-context: play"))
    assert provider.scope() == before != scope()


@pytest.mark.parametrize(
    ("old", "new", "error", "message"),
    [
        ("current-context: work", "current-context: wrok", InvalidSettings, "play, work"),
        ("current-context: work", "", Unsupported, "use-context"),
        ("cluster: one,", "cluster: three,", InvalidSettings, "no cluster 'three'"),
        ('server: "https://one.example.com:6443/"', "", InvalidSettings, "`server`"),
        ("{token: not-for-messages}", "{token: not-for-messages", InvalidSettings, "line 16"),
        ("{token:", "{as: admin, token:", Unsupported, "`as`"),
        (KUBECONFIG, "- not-for-messages", InvalidSettings, "no kubeconfig"),
    ],
)
def test_a_wrong_file_gets_a_message_that_names_the_cause(path, old, new, error, message):
    path.write_text(KUBECONFIG.replace(old, new))
    with pytest.raises(error, match=message) as failure:
        scope()
    assert "not-for-messages" not in str(failure.value)


def test_no_kubeconfig_is_an_error_with_advice(path):
    path.unlink()
    with pytest.raises(Unsupported, match="Set KUBECONFIG"):
        scope()
    with pytest.raises(Unsupported, match="doesn't exist"):
        scope(kubeconfig=str(path))


@pytest.mark.parametrize("wrong", [{"run_as": "app"}, {"run_as": "0:0"}, {"drive_size": "big"}])
def test_a_wrong_setting_is_refused_at_once(wrong):
    with pytest.raises(InvalidSettings, match=next(iter(wrong))):
        KubernetesProvider(**wrong)


def test_importing_the_provider_loads_no_client():
    script = (
        "import sys, sandlease.providers.kubernetes as k; k.KubernetesProvider();"
        "print(sorted({'aiohttp', 'yaml', 'httpx'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"


def test_a_missing_extra_names_the_install_command(path, monkeypatch):
    monkeypatch.setitem(sys.modules, "yaml", None)
    with pytest.raises(Unsupported, match=r"pip install '\.\[kubernetes\]'"):
        scope()
