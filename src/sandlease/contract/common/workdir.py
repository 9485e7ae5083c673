"""The folder that a sandbox's commands start in."""

from sandlease.contract.shell import Shell
from sandlease.errors import Unsupported
from sandlease.model.spec import Spec

DEFAULT_WORKDIR = "/workspace"

_FIRST_USABLE = """
for folder; do mkdir -p "$folder" && printf %s "$folder" && exit; done
id -u; id -g; exit 1
"""
MAKE_FOR_USER = '{ [ -d "$1" ] || { mkdir -p "$1" && chown "$2" "$1"; }; } && printf %s "$1"'


def choose_workdir(spec: Spec, of_image: str | None) -> str:
    return spec.workdir or (of_image if of_image and of_image != "/" else DEFAULT_WORKDIR)


async def make_workdir(shell: Shell, spec: Spec, of_image: str | None = None) -> str:
    """Return a new sandbox's workdir, once it exists. Only one that is made here is the user's."""
    folder = choose_workdir(spec, of_image)
    # An image's own user may not be able to write the root folder, and nobody else can be asked.
    choices = [folder] if spec.workdir or spec.user else [folder, f"/tmp{folder}"]
    made = await shell.run(_FIRST_USABLE, *choices, user=spec.user)
    if made.exit_code and spec.user:
        made = await shell.run(MAKE_FOR_USER, folder, ":".join(made.stdout.split()), user="root")
    if made.exit_code or made.stdout not in choices:
        why = made.stderr.strip() or "it is read-only"
        raise Unsupported(f"the workdir {folder} can't be used: {why:.300}")
    return made.stdout
