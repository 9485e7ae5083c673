"""A proxy that another release started is replaced, along with its gateway."""

from sandlease import Sandbox
from sandlease.network import control
from sandlease.testing.guest import reaches
from tests.local.kernel import has_ended
from tests.network.clients import proxy_processes
from tests.support.servers import Site


class OtherRules(control.SetRules, frozen=True, tag="set_rules.other"):
    pass


def test_new_rules_come_with_a_new_proxy(on_docker, home, tmp_path, monkeypatch):
    with Site(tmp_path) as site, Sandbox.ephemeral(**on_docker, network=["example.com"]) as box:
        (old,) = proxy_processes()
        monkeypatch.setattr(control, "SetRules", OtherRules)
        monkeypatch.setattr(control, "PROTOCOL", "other")
        for _ in range(2):
            box.set_network([f"127.0.0.1:{site.port}"])
            assert reaches(box, ("127.0.0.1", site.port))
        assert has_ended(old)
