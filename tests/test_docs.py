"""The manual's examples run, and what it points to exists."""

import os
import re
import subprocess
import sys
from importlib.metadata import entry_points

import pytest

import sandlease
from sandlease.contract import Capability
from tests.support.machine import ROOT, sandbox_folders

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
# The examples on the other pages need an engine or a server, and their own suites cover them.
SELF_CONTAINED = ["README.md", *(f"docs/{page}.md" for page in ("lifetimes", "commands", "pools"))]


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", (ROOT / page).read_text())


@pytest.mark.parametrize("page", SELF_CONTAINED)
def test_the_python_examples_run_and_leave_nothing(home, page):
    examples = blocks(page, "python")
    assert examples
    subprocess.run([sys.executable, "-c", "\n".join(examples)], check=True)
    assert sandbox_folders(home) == []


def test_the_shell_example_runs(home):
    path = f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"
    [script] = blocks("docs/cli.md", "sh")
    printed = subprocess.check_output(["sh", "-ec", script], env=os.environ | {"PATH": path})
    assert printed.startswith(b"hello\n42\n")


def test_every_exception_is_documented_with_its_code():
    page = (ROOT / "docs/errors.md").read_text()
    for name in sandlease.__all__:
        if code := vars(getattr(sandlease, name)).get("code"):
            assert name in page
            assert not isinstance(code, str) or code in page or name == "SandleaseError"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", path.read_text())
            slugs = [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
            assert anchor in slugs, f"{target}#{anchor}"


def test_the_provider_table_matches_the_code():
    page = (ROOT / "docs/providers.md").read_text()
    table = {
        row[0]: row[1:]
        for row in re.findall(r"(?m)^\| \[`(\w+)`.*?" + r"\|(.*?)" * 4 + r"\|$", page)
    }
    ours = [
        point
        for point in entry_points(group="sandlease.providers")
        if point.dist.name == "sandlease"
    ]
    assert table.keys() == {point.name for point in ours}
    forms = {
        "NAME": "name",
        "NAME_OR_CONTEXT": "name, context",
        "LOADABLE": "name, context, archive",
    }
    for point in ours:
        provider = point.load()()
        accepts, isolation, lacks, bound = map(str.strip, table[point.name])
        assert (accepts, isolation) == (forms[provider.sandbox_accepts.name], provider.isolation)
        assert lacks == ", ".join(sorted(set(Capability) - provider.capabilities))
        rolling = provider.rolling_deadline
        assert f"within {rolling / 60:g} min" in bound if rolling else "within" not in bound
