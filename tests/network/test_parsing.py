"""The `network` option as people write it."""

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sandlease import InvalidArgument, Sandbox
from sandlease.model.network import parse_network


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        (" None ", "none"),
        ("PUBLIC", "public"),
        ([], "none"),
        (["*"], "public"),
        (["public", "10.0.0.0/8"], ("*", "10.0.0.0/8")),
        (["b.test", " Example.COM. ", "b.test\r\n"], ("b.test", "example.com")),
        ({"*.Example.com:0443"}, ("*.example.com:443",)),
        ("example.com", ("example.com",)),
        (["a.example.com, b.example.com:22,"], ("a.example.com", "b.example.com:22")),
        (["https://Example.com", "http://[fd00::1]/"], ("[fd00::1]:80", "example.com:443")),
        ("https://*.example.com:8443/", ("*.example.com:8443",)),
        (["bücher.example"], ("xn--bcher-kva.example",)),
        (["10.0.0.1/32", "10.0.0.0/255.0.0.0:22"], ("10.0.0.0/8:22", "10.0.0.1")),
        (["FD00:0::1", "[fd00::/8]:443", "[::1]"], ("::1", "[fd00::/8]:443", "fd00::1")),
        (["::ffff:10.0.0.1", "::ffff:10.1.0.0/112"], ("10.0.0.1", "10.1.0.0/16")),
    ],
)
def test_equal_settings_get_one_spelling(written, meant):
    assert parse_network(written) == meant


@pytest.mark.parametrize(
    ("written", "advice"),
    [
        ("bridge", r"a list of hosts such as \['example.com'\]"),
        (True, "'none', 'public' or a list"),
        ({"allow": ["example.com"]}, "'none', 'public' or a list"),
        ([443], "must be text"),
        (["https://example.com/simple"], "without a path"),
        (["https://me:hunter2@example.com"], "^'…@example.com'.* without a user"),
        (["postgres://example.com"], "add the port"),
        (["https://10.0.0.0/8"], "without a path"),
        (["example.com/path"], "without a path"),
        (["example.com,,example.org"], "only letters"),
        ([""], "only letters"),
        (["example.com:0"], "1 to 65535"),
        (["example.com:https"], "1 to 65535"),
        (["*example.com"], "a wildcard is"),
        (["api.*.example.com"], "a wildcard is"),
        (["*.10.0.0.1"], "a wildcard is"),
        (["10.1.2.3/8"], "host bits"),
        (["127.1"], "4 octets"),
        (["0x7f000001"], "4 octets"),
        (["fe80::1%eth0"], "interface"),
        (["none", "example.com"], "can't be combined"),
        (["a" * 10_000_000], "at most 300"),
        (itertools.repeat("example.com"), "more than 1000 rules"),
    ],
    ids=lambda value: str(value)[:20].partition(" object")[0],
)
def test_a_bad_setting_is_refused_with_advice(written, advice):
    with pytest.raises(InvalidArgument, match=advice):
        Sandbox.create(network=written)


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(
    st.lists(
        st.sampled_from([*"a1.:*/[]%é。\uff10 ", "::", "ffff", "10.0.0.0", "/8", "none", "public"])
    )
)
def test_any_text_is_refused_or_keeps_its_meaning_when_read_again(pieces):
    try:
        network = parse_network(["".join(pieces)])
    except InvalidArgument:
        return
    assert parse_network(network) == network
