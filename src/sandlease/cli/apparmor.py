"""`sandlease apparmor`."""

import os
import shutil
import subprocess

import click

from sandlease.errors import Unsupported


@click.command()
@click.option("--remove", is_flag=True, help="Take the profile away again.")
@click.option("--dry-run", is_flag=True, help="Print the commands for root, and run nothing.")
def apparmor(remove: bool, dry_run: bool) -> None:
    """Let this installation make local sandboxes on Ubuntu 24.04 and later. It calls sudo."""
    from sandlease.providers.local import apparmor

    commands = "set -e\n" + (apparmor.removal() if remove else apparmor.installation())
    if dry_run:
        click.echo(commands, nl=False)
        return
    if not (remove or apparmor.can_restrict_namespaces()):
        click.echo("AppArmor doesn't restrict user namespaces here, so no profile is needed.")
        return
    # Only these lines run as root, and none of the code in a folder that the user can write to.
    sudo = ["sudo"] if os.geteuid() else []
    if not all(map(shutil.which, sudo)) or subprocess.run([*sudo, "sh", "-c", commands]).returncode:
        raise Unsupported(
            f"the profile wasn't {'removed' if remove else 'installed'}. Add --dry-run, and have "
            "root run what that prints"
        )
    click.echo("Removed the profile." if remove else "Installed the profile.")
