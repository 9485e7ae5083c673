"""Paths that start with `~`."""

from pathlib import Path

from sandlease import Sandbox
from sandlease.testing.guest import sh
from sandlease.testing.harness import Harness, Options


class HomeChecks(Harness):
    def test_a_tilde_is_the_guest_users_home(self, options: Options, tmp_path: Path) -> None:
        home = "/tmp/a home"
        with Sandbox.ephemeral(**{**options, "env": {"HOME": home}, "workdir": "~/w"}) as box:
            assert sh(box, "pwd") == box.workdir == f"{home}/w"
            assert box.run("pwd", cwd="~").stdout == f"{home}\n"
            box.files.write("~/app/note", "text")
            box.files.rename("~/app/note", "~/note")
            box.files.download("~/note", tmp_path / "copy")
            box.files.upload(tmp_path / "copy", "~/app/copy")
            assert sh(box, 'cat "$1/note" "$1/app/copy"', home) == "texttext"

            literal = ["~", "~$lock.docx", "~no-such-user"]
            for name in ("./~", *literal[1:]):
                box.files.write(name, "")
            assert {entry.name for entry in box.files.list()} >= set(literal)
