"""What `--env-file` makes of lines that Docker and a shell read differently."""

import click
import pytest

from sandlease.cli.env_file import read_env_file


def read(tmp_path, line):
    (tmp_path / "vars").write_text(f"{line}\n")
    return read_env_file(tmp_path / "vars")


@pytest.mark.parametrize(
    ("line", "assignment"),
    [
        ("A=", "A="),
        ("A = two words", "A=two words"),
        ("COLOUR=#fff", "COLOUR=#fff"),
        ("export A = ' # kept' # a comment", "A= # kept"),
    ],
)
def test_a_clear_line_gives_its_value(tmp_path, line, assignment):
    assert read(tmp_path, line) == [assignment]


@pytest.mark.parametrize("line", ["TOKEN= # fill this in", "A=1 # a comment", "A = 'open"])
def test_an_unclear_line_is_refused(tmp_path, line):
    with pytest.raises(click.ClickException, match="line 1: put the whole value in quotes"):
        read(tmp_path, line)
