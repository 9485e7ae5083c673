"""A proxy lives exactly as long as its sandbox."""

import subprocess
import sys

import psutil
import pytest

from sandlease import AsyncSandbox, Pool, Sandbox
from tests.local.kernel import has_ended, init_of, kill_and_wait
from tests.network.clients import CURL, proxy_processes, reached, statuses
from tests.support.servers import Site
from tests.support.waiting import wait_until

OWNER = """
import sys
from sandlease import Sandbox
print(Sandbox.create(network=sys.argv[1:]).id, flush=True)
sys.stdin.read()
"""


def spawner_of(proxy):
    assert proxy.parent().cmdline() == proxy.cmdline()
    return proxy.parent()


def test_a_proxy_starts_when_the_network_opens_and_is_gone_with_the_sandbox(site):
    others = proxy_processes()
    with Sandbox.ephemeral() as box:
        assert proxy_processes() <= others
        assert box.run([*CURL, site.url]).exit_code == 7
        assert box.network_refusals() == []

        box.set_network([site.rule])
        (proxy,) = proxy_processes() - others
        assert reached(box, site.url)
    assert has_ended(proxy)


def test_a_killed_owner_leaves_no_proxy(site):
    others = proxy_processes()
    with subprocess.Popen(
        [sys.executable, "-c", OWNER, site.rule], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as owner:
        assert owner.stdout.readline()
        (proxy,) = proxy_processes() - others
        spawner = spawner_of(proxy)
        owner.kill()
    wait_until(lambda: has_ended(proxy) and has_ended(spawner), "the end of proxy and spawner")


def test_a_killed_proxy_closes_the_network_until_it_is_set_again(site):
    others = proxy_processes()
    with Sandbox.ephemeral(network=[site.rule]) as box:
        assert not reached(box, f"http://localhost:{site.port}/")
        (proxy,) = proxy_processes() - others
        kill_and_wait(spawner_of(proxy))
        kill_and_wait(proxy)
        assert box.run([*CURL, site.url]).exit_code == 7

        box.set_network([site.rule])
        assert reached(box, site.url)
        assert [refusal.host for refusal in box.network_refusals()] == ["localhost"] * 2


def test_a_proxy_that_the_warden_started_outlives_it(site, home):
    pool = Pool.apply("online", size=1, max_size=1, ttl="5m", network=[site.rule])
    try:
        pool.wait()
        with pool.claim() as box:
            (proxy,) = proxy_processes()
            spawner = spawner_of(proxy)
            (lock,) = home.glob("wardens/*.lock")
            psutil.Process(int(lock.read_text().split()[0])).kill()
            wait_until(lambda: has_ended(spawner), "the end of the warden's spawner")
            assert reached(box, site.url)
    finally:
        pool.delete(force=True)


def test_a_restarted_sandbox_gets_its_latest_rules(site):
    others = proxy_processes()
    by_name = f"localhost:{site.port}"
    with Sandbox.ephemeral(network=[site.rule, by_name], restart="on-failure") as box:
        (first,) = proxy_processes() - others
        box.set_network([site.rule])
        kill_and_wait(init_of(box.id))
        wait_until(lambda: has_ended(first) and proxy_processes() - others, "a new proxy")
        wait_until(lambda: box.refresh() or box.info.instance == 2, "a second boot")
        assert reached(box, site.url)
        assert not reached(box, f"http://{by_name}/")


def test_the_command_line_allows_a_host_and_shows_refusals(site):
    def sandlease(*arguments):
        command = [sys.executable, "-m", "sandlease", *arguments]
        return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout

    sandlease("create", "--name", "allowing", "--ttl", "5m", "--allow", site.rule)
    try:
        box = Sandbox.connect("allowing")
        assert reached(box, site.url)
        assert not reached(box, f"http://localhost:{site.port}/")
        assert f"localhost:{site.port}" in sandlease("inspect", "allowing")
    finally:
        Sandbox.delete("allowing")


def test_loopback_stays_the_guests_own_under_a_spelling_that_is_not_listed(site):
    (site.folder / "whose").write_text("the host's")
    with Sandbox.ephemeral(network=[site.rule]) as box:
        box.files.write("whose", "the guest's")
        box.spawn(["python3", "-m", "http.server", str(site.port)]).wait_for_port(site.port)

        def whose(host):
            return box.run(["curl", f"http://{host}:{site.port}/whose"], check=True).stdout

        assert (whose("127.0.0.1"), whose("localhost")) == ("the host's", "the guest's")
        box.set_network([f"localhost:{site.port}"])
        assert (whose("127.0.0.1"), whose("localhost")) == ("the guest's", "the host's")


def test_a_server_that_is_down_is_named(tmp_path):
    with Site(tmp_path) as gone:
        rule = f"127.0.0.1:{gone.port}"
    with Sandbox.ephemeral(network=[rule]) as box:
        assert statuses(box, f"http://{rule}/") == (502, 502)
        said = box.run([*CURL, f"http://{rule}/"]).stdout
        assert said == f"sandlease: can't connect to {rule}: Connection refused\n"


@pytest.mark.anyio
async def test_a_process_that_started_earlier_finds_the_network_closed(site):
    async with AsyncSandbox.ephemeral(network=[site.rule]) as box:
        earlier = await box.spawn(["sh", "-c", 'read -r _; curl "$0"', site.url], stdin=True)
        await box.set_network("none")
        await earlier.write(b"go\n")
        assert f"network rules refuse {site.rule}" in (await earlier.wait()).stdout
        (refusal,) = await box.network_refusals()
        assert (refusal.port, refusal.reason) == (site.port, "the network is off")
