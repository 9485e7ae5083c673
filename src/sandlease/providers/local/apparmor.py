"""Lets this installation's fork server, and no other program, make user namespaces on Ubuntu.

AppArmor picks a profile by the file that is executed, and a profile for Python would cover all its
scripts. So ours is for a script of root's, which can only start the fork server.
"""

import os
import shlex
import sys
import zlib
from pathlib import Path

_LAUNCH = Path(__file__).with_name("runtime") / "launch.py"
_SCRIPTS, _PROFILES = "/usr/local/libexec", "/etc/apparmor.d"
_ABI = "abi/4.0"  # the first that knows of user namespaces


def launcher() -> list[str]:
    """The command that starts a fork server, under its profile if that is installed."""
    script = f"{_SCRIPTS}/{_name()}"
    return [script] if os.access(script, os.X_OK) else _command()


def can_restrict_namespaces() -> bool:
    enabled = Path("/sys/module/apparmor/parameters/enabled")
    return Path(_PROFILES, _ABI).exists() and enabled.exists() and enabled.read_text() == "Y\n"


def installation() -> str:
    """Shell commands for root. The script comes last, since `launcher` goes by it."""
    script, profile = f"{_SCRIPTS}/{_name()}", f"{_PROFILES}/{_name()}"
    rules = f"abi <{_ABI}>,", f"profile {_name()} {script} flags=(unconfined) {{ userns, }}"
    lines = "#!/bin/sh", f'exec {shlex.join(_command())} "$@"'
    return (
        f"umask 022\n"
        f"printf '%s\\n' {shlex.join(rules)} >{profile}\n"
        f"apparmor_parser --replace {profile}\n"
        f"mkdir -p {_SCRIPTS}\n"
        f"printf '%s\\n' {shlex.join(lines)} >{script}\n"
        f"chmod 755 {script}\n"
    )


def removal() -> str:
    script, profile = f"{_SCRIPTS}/{_name()}", f"{_PROFILES}/{_name()}"
    return (
        f"rm -f {script}\n"
        f"if [ -e {profile} ]; then apparmor_parser --remove {profile} || true; fi\n"
        f"rm -f {profile}\n"
    )


def _command() -> list[str]:
    return [os.path.realpath(sys.executable), "-I", "-S", "-X", "utf8", os.path.realpath(_LAUNCH)]


def _name() -> str:
    """Each installation has its own, so that several can be allowed side by side."""
    return f"sandlease-{zlib.crc32(os.fsencode(shlex.join(_command()))):08x}"
