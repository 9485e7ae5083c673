"""The public surface is frozen: all that was released is there, and nothing has joined it."""

import pytest

from tests.docs.surface import released, today
from tests.support.requirements import require_modules


@pytest.mark.parametrize("section", released())
def test_the_surface_is_the_released_one(section):
    if section == "routes":
        require_modules("fastapi", "prometheus_client")
    assert today(section) == released()[section]
