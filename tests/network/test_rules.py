"""Who is reached and who is refused, on a network where every address has a server."""

import itertools

import pytest

from sandlease import Sandbox
from sandlease.network.refusals import KEPT
from tests.network import world as at
from tests.network.clients import CURL, echo, reached, statuses


@pytest.fixture(scope="module")
def box(world):
    with world.sandbox(network=["allowed.test"]) as box:
        assert reached(box, "http://allowed.test/"), "its creator has exited, and took the network"
        yield box


def test_a_listed_name_is_reached_and_no_other_name_or_bare_address(box, world):
    box.set_network(["allowed.test"])
    assert reached(box, "http://allowed.test/")
    assert reached(box, "http://ALLOWED.test.:8080/")
    assert not reached(box, "http://unlisted.test/secret")
    assert not reached(box, f"http://{at.PUBLIC}/secret")
    assert "/secret" not in world.site.visits


def test_an_unlisted_name_is_never_even_resolved(box, world):
    box.set_network(["allowed.test", "11.0.0.0/24"])
    assert not reached(box, "http://smuggled-data.test/")
    assert "allowed.test" in world.resolver.asked
    assert "smuggled-data.test" not in world.resolver.asked


def test_a_wildcard_covers_what_is_below_a_name(box):
    box.set_network(["*.wild.test"])
    assert reached(box, "http://a.b.wild.test/")
    assert not reached(box, "http://wild.test/")
    assert not reached(box, "http://notwild.test/")


def test_a_port_narrows_a_rule(box):
    box.set_network(["allowed.test:8080", "private.test", "10.11.0.0/16:8080"])
    for name in ("allowed.test", "private.test"):
        assert reached(box, f"http://{name}:8080/")
        assert not reached(box, f"http://{name}/")


def test_a_block_admits_its_addresses_in_both_families(box):
    box.set_network(["10.11.0.0/16", "fd11::/16"])
    for address in (at.PRIVATE, f"[{at.PRIVATE_6}]", f"[::ffff:{at.PRIVATE}]"):
        assert reached(box, f"http://{address}/")
    assert not reached(box, f"http://{at.PUBLIC}/")


@pytest.mark.parametrize(
    ("name", "address", "kind"),
    [
        ("private.test", at.PRIVATE, "private"),
        ("private6.test", at.PRIVATE_6, "private"),
        ("link-local.test", at.LINK_LOCAL, "link-local"),
        ("loopback.test", "127.0.0.1", "loopback"),
        ("mapped.test", "127.0.0.1", "loopback"),
        ("own.test", at.OWN, "host's own"),
    ],
)
def test_a_listed_name_needs_its_private_address_listed_too(box, name, address, kind):
    box.set_network([name])
    assert not reached(box, f"http://{name}/")
    refusal = box.network_refusals()[-1]
    assert (refusal.host, refusal.port) == (name, 80)
    assert f"resolves to the {kind} address {address}" in refusal.reason
    assert address not in box.run([*CURL, f"http://{name}/"]).stdout

    box.set_network([name, address])
    assert reached(box, f"http://{name}/")


def test_public_reaches_other_machines_public_addresses_only(box, world):
    box.set_network("public")
    for host in ("unlisted.test", "six.test", at.PUBLIC, f"[{at.PUBLIC_6}]"):
        assert reached(box, f"http://{host}/"), host
    for host in (
        *("localhost", "127.0.0.1", "127.9.9.9", "0.0.0.0", "[::1]", "[::]", "[::ffff:127.0.0.1]"),
        *(at.OWN, f"[{at.OWN_6}]", f"[::ffff:{at.OWN}]", "own.test"),
        *(at.PRIVATE, f"[{at.PRIVATE_6}]", f"[::ffff:{at.PRIVATE}]", at.LINK_LOCAL, at.SHARED),
    ):
        assert not reached(box, f"http://{host}/secret"), host
    assert "/secret" not in world.site.visits + world.own_site.visits


def test_the_address_that_was_checked_is_the_one_dialled(box, world):
    box.set_network("public")
    assert echo(box, "http://mixed.test/echo")["address"] == at.PUBLIC

    answers = itertools.chain([at.PUBLIC], itertools.repeat(at.PRIVATE))
    world.resolver.names["moving.test"] = lambda version: [next(answers)] if version == 4 else []
    assert echo(box, "http://moving.test/echo")["address"] == at.PUBLIC
    assert not reached(box, "http://moving.test/")


def test_a_name_that_does_not_resolve_is_an_error_and_no_refusal(box):
    box.set_network(["missing.test"])
    assert statuses(box, "http://missing.test/") == (502, 502)
    assert "missing.test doesn't resolve" in box.run([*CURL, "http://missing.test/"]).stdout
    assert "missing.test" not in [refusal.host for refusal in box.network_refusals()]


def test_a_flood_of_refusals_keeps_only_the_latest(box):
    box.set_network(["allowed.test"])
    box.run([*CURL, f"http://host-[1-{3 * KEPT}].test/", "--no-globoff"], check=True)
    hosts = [refusal.host for refusal in box.network_refusals()]
    assert hosts == [f"host-{number}.test" for number in range(2 * KEPT + 1, 3 * KEPT + 1)]


def test_a_client_that_ignores_the_proxy_reaches_nothing(box, world):
    box.set_network(["allowed.test", at.PUBLIC])
    for host, failure in (("allowed.test", 6), (at.PUBLIC, 7)):
        assert box.run([*CURL, "--noproxy", "*", f"http://{host}/direct"]).exit_code == failure
    assert "/direct" not in world.site.visits


def test_a_change_of_rules_cuts_what_it_forbids_and_nothing_else(box):
    box.set_network(["allowed.test", "private.test", at.PRIVATE, "unlisted.test"])

    def download(name, *options):
        process = box.spawn([*CURL, "--no-buffer", *options, f"http://{name}/drip"])
        assert next(iter(process.stdout.lines())).strip() == "drip"
        return process

    kept = download("allowed.test")
    cut = [
        download("unlisted.test"),
        download("unlisted.test", "--proxytunnel"),
        download("private.test", "--proxytunnel"),
    ]
    box.set_network(["allowed.test", "private.test"])
    # 56 is a reset: no client may take the part that it got for the whole.
    assert [process.wait().exit_code for process in cut] == [56, 56, 56]
    assert kept.exit_code is None

    box.set_network("none")
    assert kept.wait().exit_code == 56
    assert Sandbox.get(box.id).network == "none"
