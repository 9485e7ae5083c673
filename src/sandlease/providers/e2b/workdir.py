"""A new sandbox's workdir. As in E2B's own SDK, it is the user's home unless one is asked for."""

from sandlease.contract import Spec
from sandlease.contract.common.workdir import DEFAULT_WORKDIR, MAKE_FOR_USER
from sandlease.contract.shell import Shell
from sandlease.errors import Unsupported

_TRY_WORKDIR = """
folder=${1:-$HOME}
mkdir -p "$folder" && [ -w "$folder" ] && printf %s "$folder" && exit
printf %s "$(id -u):$(id -g)"; exit 1
"""


async def make_workdir(shell: Shell, spec: Spec) -> str:
    tried = await shell.run(_TRY_WORKDIR, spec.workdir or "", user=spec.user)
    if tried.exit_code == 0:
        return tried.stdout
    workdir = spec.workdir or DEFAULT_WORKDIR
    given = await shell.run(MAKE_FOR_USER, workdir, tried.stdout, user="root")
    if given.exit_code:
        raise Unsupported(f"can't make the workdir {workdir}: {given.stderr.strip():.300}")
    return workdir
