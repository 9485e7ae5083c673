"""How the shell text that a model writes is run, and what the model is told about it."""

from sandlease import CommandTimeout, Result

# Models write for bash, and read the two streams as one. The text arrives on stdin, so its length
# has no limit, and the command itself then finds stdin at its end.
SHELL = (
    "/bin/sh",
    "-c",
    """shell=$(command -v bash) || shell=/bin/sh; exec "$shell" -c 'eval "$(cat)"' 2>&1""",
)
TIMED_OUT = 124


def describe(ending: Result | CommandTimeout) -> tuple[int, str, bool]:
    """Return the exit code, the output with a word on any kill, and whether its start was cut."""
    result = ending if isinstance(ending, Result) else ending.result
    output = result.stdout + result.stderr
    if isinstance(ending, CommandTimeout):
        return TIMED_OUT, f"{output}\n[{ending}]", result.truncated
    if result.out_of_memory:
        output += "\n[a process was killed because the sandbox ran out of memory]"
    return result.exit_code, output, result.truncated
