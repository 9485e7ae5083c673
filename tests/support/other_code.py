"""A copy of Sandlease that differs from this one, as another release does."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import sandlease


class OtherCode:
    def __init__(self, folder):
        self._folder = folder / "other"
        shutil.copytree(Path(sandlease.__file__).parent, self._folder / "sandlease")

    def change(self, *paths):
        for path in paths:
            with open(self._folder / "sandlease" / path, "a") as file:
                file.write("# changed\n")
        return self

    def popen(self, script, env=None, **options):
        return subprocess.Popen(
            [sys.executable, "-P", "-c", f"import sys\nfrom sandlease import *\n{script}"],
            env={**os.environ, **(env or {}), "PYTHONPATH": str(self._folder)},
            stdout=subprocess.PIPE,
            text=True,
            **options,
        )

    def run(self, script, env=None):
        with self.popen(script, env) as process:
            said, _ = process.communicate()
        assert process.returncode == 0
        return said.strip()
