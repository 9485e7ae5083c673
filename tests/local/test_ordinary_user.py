"""The same suites again without root, with one id and with subordinate ids."""

import sys

import pytest

from tests.support.images import busybox_archive, debian_archive, one_binary_archive
from tests.support.users import ordinary_user

NEEDS_A_CGROUP = "memory_limit or cpu_limit"


@pytest.mark.parametrize(
    ("subordinate_ids", "suites", "left_out"),
    [
        (
            False,
            ["test_conformance.py::TestHostTools", "test_isolation.py", "test_commands.py"],
            f"{NEEDS_A_CGROUP} or (TestHostTools and user)",
        ),
        (
            True,
            ["test_conformance.py::TestImage", "test_isolation.py", "test_users.py"],
            NEEDS_A_CGROUP,
        ),
    ],
    ids=["one id", "subordinate ids"],
)
def test_as_an_ordinary_user(subordinate_ids, suites, left_out):
    with ordinary_user(subordinate_ids) as user:
        for make_as_root in (busybox_archive, one_binary_archive, debian_archive):
            make_as_root()
        result = user.run(
            *(sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--tb=short"),
            *(f"tests/local/{suite}" for suite in (*suites, "test_snapshots.py")),
            "tests/local/test_lifetime.py::test_a_destroy_removes_the_deepest_and_most_locked_tree",
            *("-k", f"not ({left_out} or whole_or_absent)"),
            env={"SANDLEASE_TEST_STRICT": "1"},
        )
    assert result.returncode == 0, result.stdout + result.stderr
