"""Blaxel's own SDK against a stand-in on loopback, or with `--live blaxel` against Blaxel."""

import dataclasses
import time

import pytest

from sandlease import Sandbox
from sandlease.errors import (
    CredentialsRejected,
    ImageRefused,
    ProviderUnavailable,
    QuotaExceeded,
    SandboxGone,
    Unsupported,
)
from sandlease.providers.blaxel import BlaxelProvider
from sandlease.testing import ProviderConformance
from tests.hosted.live import is_live
from tests.hosted.scenarios import FaultScenarios, refusal_of
from tests.support.machine import Program, kill_wardens
from tests.support.requirements import require_modules
from tests.support.servers import Site
from tests.support.waiting import wait_until

require_modules("blaxel", "aiohttp")


@pytest.fixture(scope="module")
def vendor(tmp_path_factory):
    folder = tmp_path_factory.mktemp("blaxel")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SANDLEASE_HOME", str(folder / "home"))
        patch.setenv("DO_NOT_TRACK", "1")
        patch.setenv("BL_ENABLE_OPENTELEMETRY", "false")
        patch.setenv("BL_API_KEY", "keeps the SDK from reading a login")
        patch.setenv("BL_WORKSPACE", "stand-in")
        patch.setenv("no_proxy", "127.0.0.1")
        from tests.hosted.standins.blaxel import Blaxel

        with Blaxel(folder) as vendor:
            patch.setenv("BL_API_KEY", vendor.secret)
            yield vendor
            kill_wardens(folder)


@pytest.fixture(scope="module")
def provider(request):
    if is_live(request, "blaxel"):
        return BlaxelProvider()
    vendor = request.getfixturevalue("vendor")
    return BlaxelProvider(api_url=vendor.url, api_key=vendor.secret, settling_time=2)


class TestConformance(ProviderConformance):
    bulk_bytes = 1 << 20
    many_files = 100
    memory_limit = 1 << 30

    @pytest.fixture(scope="class")
    @classmethod
    def outside(cls, request, tmp_path_factory):
        if is_live(request, "blaxel"):
            yield "example.org", 80
            return
        folder = tmp_path_factory.mktemp("site")
        (folder / "index.html").write_text("hi")
        with Site(folder) as site:
            yield "localhost", site.port

    def test_a_command_over_the_memory_limit_has_a_typed_cause(self, request, options):
        """A stand-in has no VM to size, so there this reads the size that was asked for."""
        if is_live(request, "blaxel"):
            super().test_a_command_over_the_memory_limit_has_a_typed_cause(options)
            return
        with Sandbox.ephemeral(**options, memory="2GiB"):
            machine = request.getfixturevalue("vendor").billed()[-1]
            assert machine.record["spec"]["runtime"]["memory"] == 2048


class TestFaults(FaultScenarios):
    pass


def test_blaxels_errors_become_the_history_in_order(vendor, provider):
    reported = [
        ("VM_EXITED", False, "vm-a", "2030-01-01T00:00:01.123456789Z"),
        ("VM_NETWORK_FAILURE", False, "vm-b", "2030-01-01T00:00:02Z"),
        ("VM_EXITED", True, "vm-b", "2030-01-01T00:00:03Z"),
    ]
    with Sandbox.create(provider=provider) as box:
        vendor.billed()[-1].record |= {
            "status": "FAILED",
            "errors": [
                {
                    "code": code,
                    "fatal": fatal,
                    "instance": name,
                    "time": when,
                    "message": "it\nfell",
                }
                for code, fatal, name, when in reported
            ],
        }
        with pytest.raises(SandboxGone):
            box.run("true")
    errors = Sandbox.get(box.id).errors
    assert [(e.code, e.fatal, e.instance, e.message, e.time.second) for e in errors] == [
        ("VM_EXITED", False, 1, "it fell (instance vm-a)", 1),
        ("VM_NETWORK_FAILURE", False, 2, "it fell (instance vm-b)", 2),
        ("VM_EXITED", True, 2, "it fell (instance vm-b)", 3),
    ]


@pytest.mark.parametrize(
    ("options", "error", "named"),
    [
        ({"network": ["example.com:443"]}, Unsupported, "example.com:443"),
        ({"network": ["192.0.2.0/24"]}, Unsupported, "192.0.2.0/24"),
        ({"image": "python:3.13"}, ImageRefused, "bl deploy"),
    ],
)
def test_what_blaxel_cannot_do_is_refused_by_name(provider, options, error, named):
    reason = refusal_of(provider, **options)
    assert type(reason) is error
    assert named in str(reason)


def test_a_sandbox_that_comes_back_without_its_firewall_is_destroyed(vendor, provider, monkeypatch):
    earlier = vendor.billed()
    monkeypatch.setattr(vendor, "has_firewall", False)
    assert "firewall" in str(refusal_of(provider))
    assert set(vendor.billed()) <= set(earlier)


def test_a_full_quota_is_not_taken_for_bad_credentials(vendor, provider, monkeypatch):
    monkeypatch.setattr(vendor, "over_quota", True)
    assert type(refusal_of(provider)) is QuotaExceeded


def test_a_missing_key_names_its_variable(provider, monkeypatch):
    monkeypatch.delenv("BL_API_KEY")
    reason = refusal_of(dataclasses.replace(provider, api_key=None))
    assert type(reason) is CredentialsRejected
    assert "BL_API_KEY" in str(reason)


def test_expires_at_is_the_deadline_that_blaxel_granted(vendor, provider):
    with Sandbox.create(provider=provider) as box:
        machine = vendor.billed()[-1]
        assert machine.deadline < time.time() + provider.rolling_deadline + 1
        box.detach()
        wait_until(lambda: machine.deadline > time.time() + 3600, "the long deadline")
        wait_until(
            lambda: abs(Sandbox.get(box.id).expires_at.timestamp() - machine.deadline) < 60,
            "the plan's maximum in the record",
        )
        box.adopt()


def test_a_gap_in_a_log_is_an_error(vendor, provider, monkeypatch):
    with Sandbox.ephemeral(provider=provider) as box:
        monkeypatch.setattr(vendor, "truncate_logs", True)
        with pytest.raises(ProviderUnavailable, match="dropped output"):
            box.run("true")


def test_the_sdk_loads_late_and_leaves_the_programs_logging_alone(vendor):
    source = """
        import logging
        import sandlease.providers.blaxel
        print("blaxel" in sys.modules)
        import sandlease.providers.blaxel.sdk
        print(logging.root.handlers, logging.root.level, logging.getLogger("httpx").level)
    """
    with Program(source) as program:
        assert [program.line(), program.line()] == ["False", "[] 30 0"]


def test_a_missing_extra_gives_the_install_command(vendor):
    source = """
        from sandlease.errors import NoProviderAvailable
        from sandlease.providers.blaxel import BlaxelProvider
        sys.modules["blaxel"] = None
        try:
            Sandbox.create(provider=BlaxelProvider(api_url=sys.argv[1]))
        except NoProviderAvailable as error:
            print(error)
    """
    with Program(source, vendor.url) as program:
        assert "pip install '.[blaxel]'" in program.line()
