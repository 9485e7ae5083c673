"""A renewal that crosses a destroy."""

import pytest

from sandlease import Sandbox
from sandlease.contract import Ref
from sandlease.errors import SandboxGone
from sandlease.testing.inventory import Inventory
from tests.support.kubernetes import job_name


def test_a_renewal_does_not_lift_the_deadline_of_a_job_that_is_being_destroyed(cluster, provider):
    with Sandbox.ephemeral(provider=provider) as box, Inventory.open(provider, 0) as inventory:
        job = job_name(box)
        # What a destroy marks first, and all that is left of one whose process died.
        cluster.call(
            "PATCH", f"jobs/{job}", {"metadata": {"annotations": {"sandlease/destroying": "true"}}}
        )
        with pytest.raises(SandboxGone):
            inventory.ask(lambda provider: provider.renew(Ref(job, inventory.ledger), None))
        assert cluster.call("GET", f"jobs/{job}")["spec"]["activeDeadlineSeconds"]
