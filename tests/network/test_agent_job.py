"""examples/agent_job.py, against a git server and a package index of the test's own."""

import subprocess
import sys

from tests.network import publishing
from tests.support.requirements import require_programs

TESTS = """
import urllib.request

import greeting
import pytest


def test_the_dependency_came_from_the_index():
    assert greeting.TEXT == "hello"


def test_the_network_is_closed():
    with pytest.raises(OSError):
        urllib.request.urlopen("{url}/leak")
"""


def test_the_whole_job(site, pytestconfig):
    require_programs("git")
    publishing.publish_installed(site.folder, "pytest")
    publishing.publish_wheel(site.folder, "greeting", "1.0", {"greeting.py": "TEXT = 'hello'"})
    publishing.publish_repository(
        site.folder,
        "app",
        {
            "requirements.txt": "greeting\npytest\n",
            "test_app.py": TESTS.format(url=site.url),
            "index.html": "served from inside",
        },
    )

    example = pytestconfig.rootpath / "examples/agent_job.py"
    job = subprocess.run(
        [sys.executable, example, f"{site.url}/app.git", f"{site.url}/simple"],
        capture_output=True,
        text=True,
    )

    assert job.returncode == 0, job.stdout + job.stderr
    assert "pytest exited with 0: 2 passed" in job.stdout
    assert "its front page says: served from inside" in job.stdout
    assert "/leak" not in site.visits
