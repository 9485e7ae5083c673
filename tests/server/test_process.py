"""Starting, stopping and killing `sandlease serve`."""

import signal
import ssl
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest

from sandlease import AccessDenied, Pool, ProviderUnavailable, Sandbox
from tests.server.calls import create, events, listed, ok, refused, status
from tests.support.machine import running, sleeper
from tests.support.requirements import require_programs
from tests.support.server import SANDLEASE, Server
from tests.support.servers import make_authority
from tests.support.waiting import wait_until


def test_a_killed_server_keeps_live_sandboxes_and_drops_half_made_ones(tmp_path):
    kept, half_made = sleeper(), sleeper()
    with Server(tmp_path) as server, server.client() as api, ThreadPoolExecutor(1) as threads:
        (listener,) = (
            c for c in psutil.Process(server.process.pid).net_connections() if not c.raddr
        )
        assert listener.laddr.ip == "127.0.0.1"
        key = {"Idempotency-Key": "before"}
        first = ok(api.post("/v1/sandboxes", headers=key))["id"]

        with Sandbox.ephemeral(provider=server.provider()) as box:
            process = box.spawn(f"echo kept >file; {' '.join(kept)}")
            creating = threads.submit(create, api, name="half", setup=" ".join(half_made))
            wait_until(lambda: running(kept) and running(half_made), "both jobs' start")

            server.stop(signal.SIGKILL)
            assert isinstance(creating.exception(), httpx.TransportError)
            with pytest.raises(ProviderUnavailable):
                process.wait()
            wait_until(lambda: not running(half_made), "the half-made sandbox's end")

            server.start()
            assert server.token not in server.printed
            assert box.run("cat file").stdout == "kept\n"
            assert running(kept)
            assert ok(api.post("/v1/sandboxes", headers=key))["id"] == first
            wait_until(lambda: status(api, "half") == "deleted", "the last record")
        assert not running(kept)

        # A graceful stop lets a command finish.
        path = f"/v1/sandboxes/{first}/processes"
        with api.stream("POST", path, json={"command": "sleep 1; exit 4"}) as response:
            server.process.terminate()
            assert list(events(response))[-1]["code"] == 4
        assert server.process.wait(60) == 0
        assert [record["status"] for record in server.records()] == ["running"]


def test_tls_and_the_operators_limits(tmp_path):
    require_programs("openssl")
    authority, _ = make_authority(tmp_path, ["localhost"])
    flags = ["--host", "localhost", "--tls-cert", tmp_path / "server.pem"]
    flags += ["--tls-key", tmp_path / "server.key", "--network", "none", "--max-ttl", "10m"]
    flags += ["--allow-image", "registry.example.com/*", "--rate", "10"]
    with Server(tmp_path, *flags) as server:
        assert server.url.startswith("https://")
        with pytest.raises(ProviderUnavailable, match="isn't trusted"):
            Pool.get("any", provider=server.provider())

        provider = server.provider(ca_file=str(authority))
        for option in ({"network": "public"}, {"image": "example.com/other"}):
            with pytest.raises(AccessDenied):
                Sandbox.create(provider=provider, **option)
        with Sandbox.ephemeral(provider=provider) as box:
            # Our client waits out the rate limit.
            assert [box.run(f"exit {code}").exit_code for code in range(25)] == list(range(25))
            box.detach()
            assert 0 < box.expires_at.timestamp() - time.time() <= 600
            box.adopt()

        trusting = ssl.create_default_context(cafile=authority)
        with server.client(verify=trusting) as api, ThreadPoolExecutor(8) as threads:
            burst = lambda: threads.map(api.get, ["/v1/drives"] * 40)  # noqa: E731
            limited = wait_until(lambda: [a for a in burst() if not a.is_success], "a refusal")
            assert refused(limited[0]) == (429, "THROTTLED")
        with server.client(server.tokens.create("calm"), verify=trusting) as calm:
            assert listed(calm) == []


def test_a_bad_start_says_why(server, tmp_path):
    def complaint(*flags, **env):
        env = server.env | {"SANDLEASE_HOME": str(tmp_path)} | env
        done = subprocess.run(
            [*SANDLEASE, "serve", *flags], env=env, capture_output=True, text=True
        )
        assert (done.returncode, done.stdout) == (125, "")
        return done.stderr

    assert "already in use" in complaint("--port", str(server.port))
    assert "can't run on the remote provider" in complaint("--port", "0", **server.variables)
    assert not (tmp_path / "server/tokens.json").exists()
