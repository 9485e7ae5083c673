"""Installed plugins are found by name, and a broken one breaks nothing else."""

import os
import subprocess
import sys

import pytest

BROKEN = {
    "raises": ("raise RuntimeError('no licence server')", "no licence server"),
    "exits": ("raise SystemExit(3)", "SystemExit"),
    "lacks-sdk": ("import vendor_sdk_that_is_missing", "vendor_sdk_that_is_missing"),
    "misnamed": ("", "has no attribute 'Plugin'"),
    "no-provider": ("Plugin = print", "isn't a subclass of sandlease.Provider"),
    "unfinished": ("import sandlease\nclass Plugin(sandlease.Provider): ...", "must implement"),
}


@pytest.fixture(scope="module")
def python(site_packages, tmp_path_factory):
    """Runs a new interpreter that has the example provider and the broken plugins installed."""
    folder = tmp_path_factory.mktemp("broken")
    (info := folder / "broken-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: broken\nVersion: 1.0\n")
    points = ["[sandlease.providers]"]
    for number, (name, (source, _)) in enumerate(BROKEN.items()):
        (folder / f"broken_{number}.py").write_text(source)
        points.append(f"{name} = broken_{number}:Plugin")
    (info / "entry_points.txt").write_text("\n".join(points))

    def python(*arguments, **variables):
        path = os.pathsep.join([str(folder), os.environ["PYTHONPATH"]])
        return subprocess.run(
            [sys.executable, *arguments],
            env={**os.environ, "PYTHONPATH": path, **variables},
            capture_output=True,
            text=True,
        )

    return python


def test_a_plugin_serves_by_name_after_every_broken_one_in_its_chain(python):
    script = """
import sys, sandlease
with sandlease.Sandbox.ephemeral(provider=sys.argv[1]) as box:
    print(box.provider, box.run("echo served").stdout, *(e.message for e in box.errors), sep="\\n")
"""
    done = python("-c", script, ",".join([*BROKEN, "bubblewrap"]))
    assert done.stdout.startswith("bubblewrap\nserved\n"), done.stderr
    for _, cause in BROKEN.values():
        assert cause in done.stdout


def test_a_broken_plugin_that_nobody_asks_for_is_never_imported(python):
    script = """
import sys, sandlease
with sandlease.Sandbox.ephemeral(provider="local") as box:
    print(box.errors, [name for name in sys.modules if name.startswith("broken")])
"""
    done = python("-c", script)
    assert (done.stdout, done.stderr) == ("[] []\n", "")


def test_a_broken_plugin_that_is_asked_for_is_named_with_its_cause(python):
    done = python("-m", "sandlease", "run", "--provider", "raises", "--", "true")
    assert done.returncode == 125
    assert "broken_0:Plugin" in done.stderr
    assert "no licence server" in done.stderr
    assert "Traceback" not in done.stderr


def test_a_plugins_setting_comes_from_a_variable(python):
    run = ("-m", "sandlease", "run", "--provider", "bubblewrap", "--", "echo", "served")
    assert python(*run).stdout == "served\n"
    refused = python(*run, SANDLEASE_BUBBLEWRAP_PROGRAM="no-such-bwrap")
    assert refused.returncode == 125
    assert "no-such-bwrap isn't installed" in refused.stderr
