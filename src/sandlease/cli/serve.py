"""`serve` and `token`."""

from __future__ import annotations

import importlib.util
import ipaddress
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from sandlease.cli.options import provider_option
from sandlease.cli.output import json_option, print_json, print_table, relative
from sandlease.errors import Unsupported

if TYPE_CHECKING:
    from sandlease.server.fleet import Fleet
    from sandlease.server.tokens import Tokens

_PEM = click.Path(exists=True, dir_okay=False, path_type=Path)
_EXTRA = ("fastapi", "uvicorn", "prometheus_client", "python_multipart", "wsproto")
_URL_VARIABLES = ("SANDLEASE_REMOTE_URL", "E2B_API_URL", "E2B_SANDBOX_URL", "E2B_VOLUME_API_URL")
_TOKEN_VARIABLES = ("SANDLEASE_REMOTE_TOKEN", "E2B_API_KEY")


@click.command(context_settings={"show_default": True})
@click.option("--host", default="127.0.0.1", help="The address to listen on.")
@click.option("--port", type=click.IntRange(0, 65535), default=7420, help="0 takes a free one.")
@provider_option
@click.option("--tls-cert", type=_PEM, help="Serve HTTPS with this certificate chain.")
@click.option("--tls-key", type=_PEM, help="Its private key, if that is in another file.")
@click.option(
    "--network",
    default="public",
    metavar="none|public|HOST,...",
    help="The most that a sandbox may ask for.",
)
@click.option("--allow-image", "images", multiple=True, metavar="GLOB", help="Allow only these.")
@click.option("--max-ttl", metavar="TIME", help="The furthest that a deadline may lie ahead.")
@click.option("--max-upload", default="16GiB", metavar="SIZE", help="The largest upload.")
@click.option(
    "--rate", type=click.IntRange(1), default=2000, help="Requests a second for each token."
)
def serve(
    host: str,
    port: int,
    provider: str | None,
    tls_cert: Path | None,
    tls_key: Path | None,
    network: str,
    images: Sequence[str],
    max_ttl: str | None,
    max_upload: str,
    rate: int,
) -> None:
    """Serve sandboxes to a team, with a dashboard and E2B's protocol.

    Prints the variables that clients need. The first start also makes a token.
    """
    if not all(map(importlib.util.find_spec, _EXTRA)):
        raise Unsupported("the server needs its extra: run `pip install '.[server]'` in a checkout")
    if tls_key and not tls_cert:
        raise click.UsageError("--tls-key needs --tls-cert")

    from sandlease.model.network import parse_network
    from sandlease.model.units import parse_optional_duration, parse_size
    from sandlease.server import process
    from sandlease.server.policy import Policy

    policy = Policy(
        network=parse_network(network if network.lower() == "none" else network.split(",")),
        images=tuple(images) or ("*",),
        max_ttl=parse_optional_duration(max_ttl, "--max-ttl"),
        max_upload=parse_size(max_upload, "--max-upload"),
        rate=rate,
    )
    if provider:
        os.environ["SANDLEASE_PROVIDER"] = provider

    def announce(fleet: Fleet, url: str) -> None:
        variables = {"SANDLEASE_PROVIDER": "remote"} | dict.fromkeys(_URL_VARIABLES, url)
        notes = [f"Serving {', '.join(bound.name for bound in fleet.chain.usable)} at {url}"]
        if fleet.tokens.is_new:
            variables |= dict.fromkeys(_TOKEN_VARIABLES, fleet.tokens.create("default"))
            notes.append("Keep the token below: only its hash is stored")
        if not (tls_cert or _is_loopback(host)):
            notes.append("Tokens travel in the clear: pass --tls-cert, or put TLS in front")
        click.echo("\n".join(f"# {note}" for note in notes), err=True)
        click.echo("\n".join(f"{name}={value}" for name, value in variables.items()))

    process.serve(process.Address(host, port, tls_cert, tls_key), policy, announce)


@click.group()
def token() -> None:
    """The tokens of this machine's server. Changes count at once."""


@token.command()
@click.argument("name")
@click.option("--max-sandboxes", type=click.IntRange(0), help="Its quota.  [default: 256]")
@click.option("--admin", is_flag=True, help="Let it see and destroy everybody's sandboxes.")
@json_option
def create(name: str, max_sandboxes: int | None, admin: bool, as_json: bool) -> None:
    """Make a token and print it. It can't be shown again."""
    quota = {} if max_sandboxes is None else {"max_sandboxes": max_sandboxes}
    secret = _tokens().create(name, admin=admin, **quota)
    print_json({"name": name, "token": secret}) if as_json else click.echo(secret)


@token.command()
@json_option
def ls(as_json: bool) -> None:
    """List tokens."""
    tokens = _tokens().all()
    if as_json:
        return print_json(tokens)
    return print_table(
        ["NAME", "ADMIN", "MAX SANDBOXES", "CREATED"],
        [
            (t.name, "yes" if t.admin else "no", t.max_sandboxes, relative(t.created_at))
            for t in tokens
        ],
    )


@token.command()
@click.argument("name")
def revoke(name: str) -> None:
    """Revoke a token. Its sandboxes last until their deadlines."""
    _tokens().revoke(name)


def _tokens() -> Tokens:
    from sandlease.host.paths import state_home
    from sandlease.server.tokens import Tokens

    return Tokens(state_home())


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
