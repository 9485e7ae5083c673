"""A setup that fails says all that it can."""

import pytest

from sandlease import Sandbox, SetupFailed


def test_a_failure_shows_both_streams():
    with pytest.raises(SetupFailed, match=r"(?s)the real cause.*a mere warning"):
        Sandbox.create(setup="echo the real cause; echo a mere warning >&2; false")


def test_a_setup_that_hangs_is_killed_and_keeps_its_output():
    with pytest.raises(SetupFailed, match=r"(?s)raise setup_timeout.*got this far") as raised:
        Sandbox.create(setup="echo got this far; sleep 600", setup_timeout=3)
    assert raised.value.result.stdout == "got this far\n"
