"""Network rules that once changed their meaning when they were read again."""

import pytest

from sandlease import InvalidArgument
from sandlease.model.network import parse_network


@pytest.mark.parametrize("rule", ["public.", "public.:443", "\uff50ublic", "none.:3"])
def test_a_host_never_turns_into_a_keyword(rule):
    with pytest.raises(InvalidArgument, match="a host can't be named"):
        parse_network([rule])
