"""The contract's commands, files and ports, for a provider that can only exec a program.

Implement `Exec` for the engine, and hand `Shell` the function that opens one. The guest needs
`/bin/sh` and the few utilities that BusyBox and Debian both have.
"""

from sandlease.contract.shell.exec import Exec
from sandlease.contract.shell.files import ShellFiles
from sandlease.contract.shell.scripts import SUPERVISOR_PROCESSES
from sandlease.contract.shell.shell import Shell

__all__ = ["SUPERVISOR_PROCESSES", "Exec", "Shell", "ShellFiles"]
