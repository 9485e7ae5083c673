"""`snapshot`."""

from collections.abc import Sequence
from typing import Any

import click

import sandlease
from sandlease.cli.options import label_option, provider_option, sandbox_argument
from sandlease.cli.output import json_option, pairs, print_json, print_table, relative, remove_each


@click.group()
def snapshot() -> None:
    """Save a sandbox's files, to start others from. Memory isn't saved."""


@snapshot.command()
@sandbox_argument
@click.argument("name")
@label_option
@json_option
def create(sandbox: str, name: str, labels: dict[str, str], as_json: bool) -> None:
    """Save a sandbox's files under a name."""
    with sandlease.Sandbox.connect(sandbox) as box:
        info = box.snapshot(name, labels=labels)
    print_json(info) if as_json else click.echo(name)


@snapshot.command()
@label_option
@provider_option
@json_option
def ls(as_json: bool, **filters: Any) -> None:
    """List snapshots."""
    snapshots = list(sandlease.Snapshot.list(**filters))
    if as_json:
        return print_json(snapshots)
    return print_table(
        ["NAME", "PROVIDER", "IMAGE", "CREATED", "LABELS"],
        [(s.name, s.provider, s.image, relative(s.created_at), pairs(s.labels)) for s in snapshots],
    )


@snapshot.command()
@click.argument("names", nargs=-1, required=True)
@provider_option
def rm(names: Sequence[str], provider: str | None) -> None:
    """Delete snapshots that nothing uses."""
    remove_each(names, lambda name: sandlease.Snapshot.delete(name, provider=provider))


@snapshot.command()
@click.argument("name")
@click.argument("path", type=click.Path(dir_okay=False))
@click.option("--tag", help="The image's name in the archive.")
@provider_option
def export(name: str, path: str, **options: Any) -> None:
    """Write an archive for `docker load`, and print its image's name."""
    click.echo(sandlease.Snapshot.export(name, path, **options))
