r"""The shell text that supervises a command in the guest.

An engine's exec ends when its pipes close, and can't be signalled. So the command writes to pipes
of our own, and a supervisor adds two things to its output:

    MARK pid 0 \n        on stdout, before the command starts
    MARK code kills \n   on both streams, when the command itself has ended

`kills` is how many processes the guest's cgroup has ever lost to its memory limit, or 0 if it lost
none while the command ran.

Every descendant inherits two copies of the command's tag, by which `KILL` finds it: a variable,
and a huge soft RLIMIT_RSS. Linux ignores that limit, and it survives `env -i`.
"""

import re
import secrets
import shlex

from sandlease.contract.process import Command, Terminal
from sandlease.errors import InvalidArgument

SUPERVISOR_PROCESSES = 7
"""How many processes a running command costs the guest, beside its own."""

LINGER = "SANDLEASE_LINGER"
"""Set in an exec's environment, this keeps the supervisor reading stdin after its last marks."""

SH = "/bin/sh"
HELPER_ENVIRONMENT = "export LC_ALL=C PATH=/usr/bin:/bin:/usr/sbin:/sbin:$PATH"

# Variables that a shell can't export, or would change.
_NOT_FOR_SHELLS = re.compile(r"E?UID|PPID|OPTIND|(BASH|SHELL)OPTS|\d.*|.*\W.*", re.ASCII | re.S)
_UNDECODABLE = re.compile("[\udc80-\udcff]+")
_PIECE = 30_000  # characters: Linux takes 128 KiB in one variable

# Once the engine hangs up, the first cat fails and the second keeps background jobs from blocking
# or dying of SIGPIPE. The supervisor's own stderr is closed off, since shells report signals there.
_SUPERVISE = r"""
{count_kills}
relay() {{ trap '' HUP INT TERM; {environment}; cat || exec cat >/dev/null; }}
[ -x /bin/cat ] || command -v cat >/dev/null || {{ echo 'the image has no cat' >&2; exit; }}
for _setsid in /usr/bin/setsid /bin/setsid ''; do [ -x "$_setsid" ] && break; done
exec 3>&2 5>&1 2>/dev/null
{{ {{
    trap : HUP INT TERM
    count_kills
    _before=$_kills
    $_setsid /bin/sh -c '{launch}' sh 3>&-
    _code=$?
    count_kills
    [ $_kills != $_before ] || _kills=0
    printf '{mark} %d %d\n' $_code $_kills >&4
    printf '{mark} %d %d\n%{padding}s' $_code $_kills ''
    printf '%{padding}s' '' >&4
    [ -z "${linger}" ] || ({environment}; exec cat >/dev/null)
}} | relay >&3 4>&- 5>&-; }} 4>&1 | relay 5>&-
"""

COUNT_KILLS = """count_kills() {
    for _file in /sys/fs/cgroup/memory.events /sys/fs/cgroup/memory/memory.oom_control; do
        [ -r $_file ] || continue
        while read -r _name _kills; do [ "$_name" != oom_kill ] || return 0; done <$_file
    done
    _kills=0
}"""

# Ends early unless the root has under a MiB or no inode left. Some filesystems count no inodes.
DISK_IS_FULL = f"""{HELPER_ENVIRONMENT}
set -- $(stat -f -c '%b %a %S %c %d' / 2>/dev/null)
[ "${{1:-0}}" != 0 ] || exit 1
[ $(($2 * $3)) -lt 1048576 ] || {{ [ $4 != 0 ] && [ $5 = 0 ]; }} || exit 1"""

# Stops each process as it is found, so that none can fork or lose its parent meanwhile. It uses
# only builtins, since a guest that needs it may have no room for another process. The exception
# is gVisor, which shows no limits and is slow to read a byte at a time.
KILL = r"""
tag=$1 leader=$2 found= more=1 can_grep=
[ -e /proc/1/limits ] || ! command -v grep >/dev/null || can_grep=1
tagged() {
    if [ $can_grep ]; then case $grepped in *"$1/"*) return 0;; *) return 1;; esac; fi
    while read -r line; do
        case $line in "Max resident set"*" $tag "*) return 0;; "Max resident set"*) break;; esac
    done <$1/limits
    while read -r line || [ -n "$line" ]; do
        case $line in *"SANDLEASE_COMMAND=$tag"*) return 0;; esac
        line=
    done <$1/environ
    return 1
}
while [ $more ]; do
    more=
    [ ! $can_grep ] || grepped=$(grep -ls "SANDLEASE_COMMAND=$tag" /proc/[0-9]*/environ)
    for folder in /proc/[0-9]*; do
        pid=${folder#/proc/}
        eval "[ \$found_$pid ]" && continue
        read -r line <$folder/stat || continue
        set -- ${line##*) }
        case $2 in '' | *[!0-9]*) set -- 0 0 0 0;; esac
        if [ $pid = $leader ] || [ "$4" = $leader ] || eval "[ \$found_$2 ]" || tagged $folder; then
            kill -STOP $pid
            eval found_$pid=1
            found="$found $pid" more=1
        fi
    done
done 2>/dev/null
kill -KILL $found 2>/dev/null || :
"""

# A guest without setsid gives the command no group of its own.
SIGNAL = 'kill -"$1" -"$2" 2>/dev/null || kill -"$1" "$2" 2>/dev/null || :'

_EXPORT_ARGUMENTS = 'while [ "$1" != -- ]; do export "$1"; shift; done; shift; exec "$@"'


class Tag:
    """Tells one command's processes and marks from all others'."""

    def __init__(self) -> None:
        self.kibibytes = 2**42 + secrets.randbits(42)
        self.number = self.kibibytes * 1024
        word = secrets.token_hex(12)
        # No text holds this first byte, so text is never held back as the start of a mark.
        self.mark = b"\xf5" + word.encode()
        self.mark_for_printf = r"\365" + word


def supervised(command: Command, tag: Tag, *, passes_env: bool, padding: int) -> Command:
    """Wrap a command. It travels in variables, so `ps` and `pkill -f` see it only once."""
    text = _launcher(command, tag)
    env = {
        f"SANDLEASE_{number}": text[start : start + _PIECE]
        for number, start in enumerate(range(0, len(text), _PIECE))
    }
    pieces = "".join(f"${name}" for name in env)
    launch = f'eval "unset SANDLEASE_RUN {LINGER} {" ".join(env)}; {pieces}"'
    if command.terminal:
        env["SANDLEASE_RUN"] = launch
    else:
        env["SANDLEASE_RUN"] = _SUPERVISE.format(
            count_kills=COUNT_KILLS,
            environment=HELPER_ENVIRONMENT,
            launch=launch,
            linger=LINGER,
            mark=tag.mark_for_printf,
            padding=padding or "",
        )
    argv: tuple[str, ...] = (SH, "-c", 'eval "$SANDLEASE_RUN"', "sh")
    if not passes_env:
        pairs = (f"{name}={value}" for name, value in env.items())
        argv, env = (SH, "-c", _EXPORT_ARGUMENTS, "sh", *pairs, "--", *argv), {}
    return Command(
        argv=argv,
        cwd="/",
        env=env,
        user=command.user,
        stdin=command.stdin,
        terminal=command.terminal,
    )


def _launcher(command: Command, tag: Tag) -> str:
    """What becomes the command. The caller's variables are set last, so no helper sees them."""
    odd = {name: value for name, value in command.env.items() if _NOT_FOR_SHELLS.fullmatch(name)}
    plain = {name: value for name, value in command.env.items() if name not in odd}
    no_folder = f"can't enter the working directory {command.cwd}"
    # The first mark goes past the relays, which the command could kill before they pass it on.
    lines = [
        _sized(command.terminal) if command.terminal else "exec 2>&1 >&5 5>&-",
        f"ulimit -S -m {tag.kibibytes} 2>/dev/null",
        f"export SANDLEASE_COMMAND='{tag.number}'",
        f"printf '{tag.mark_for_printf} %d 0\\n' $$",
        "" if command.terminal else "exec >&4 4>&-",
        f"cd {_quote(command.cwd)} 2>/dev/null ||"
        f" {{ printf '%s\\n' {_quote(no_folder)} >&2; exit 126; }}",
        "unset OLDPWD",
        f"set -- {' '.join(map(_quote, command.argv))}",
    ]
    if odd:
        lines.append(f'set -- "$({HELPER_ENVIRONMENT}; command -v env)" -- {_pairs(odd)} "$@"')
    if plain:
        lines.append(f"export {_pairs(plain)}")
    return "\n".join([*lines, 'exec "$@"'])


def _sized(terminal: Terminal) -> str:
    """An engine sizes a terminal only after the program has started, and perhaps asked."""
    return f"({HELPER_ENVIRONMENT}; stty rows {terminal.rows} cols {terminal.columns}) 2>/dev/null"


def _pairs(env: dict[str, str]) -> str:
    return " ".join(_quote(f"{name}={value}") for name, value in env.items())


def _quote(text: str) -> str:
    """Quote a word. Bytes that aren't UTF-8 are spelled out, since few engines can carry them."""
    if "\0" in text:
        raise InvalidArgument(f"a command, variable or path can't hold a NUL: {text!r:.80}")

    def spell(match: re.Match[str]) -> str:
        octal = "".join(f"\\{ord(character) - 0xDC00:o}" for character in match[0])
        return f"""'"$(printf '{octal}')"'"""

    return _UNDECODABLE.sub(spell, shlex.quote(text))
