"""Allow-list rules, and the hosts that they are held against. No name is resolved."""

import contextlib
import socket

from sandlease.errors import InvalidArgument
from sandlease.model import network
from sandlease.model.network import join_port, parse_host, parse_network, parse_rule, split_port

PARSERS = [network]


def seeds():
    hosts = ["example.com.", "*.example.com", "bücher.example", "10.0.0.0/8", "::ffff:10.0.0.1"]
    for host in (*hosts, "fd00::/8", "localhost", "public", "none", "*", "0x7f.1"):
        yield from (host.encode(), join_port(host, 443).encode())


def check(data):
    text = data.decode(errors="surrogateescape")
    _check_rule(text)
    _check_host(text)


def _check_rule(text):
    try:
        rule = parse_rule(text)
    except InvalidArgument:
        return
    # The ledger and the proxy get its spelling, and read that again.
    assert parse_rule(str(rule)) == rule
    assert parse_network(setting := parse_network([text])) == setting


def _check_host(text):
    try:
        host = parse_host(split_port(text)[0])
    except ValueError:
        return
    name, port = split_port(join_port(host, 80))
    assert (parse_host(name), port) == (host, 80)
    if isinstance(host, str):
        with contextlib.suppress(OSError):
            raise AssertionError(f"a resolver reads {host} as {socket.inet_aton(host)}")
