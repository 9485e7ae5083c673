import pytest

from sandlease import Sandbox
from tests.support.images import debian_archive
from tests.support.requirements import require


def test_a_user_added_inside_has_its_own_rights(has_several_users):
    require(has_several_users, "needs subordinate ids")
    with Sandbox.ephemeral(image=debian_archive()) as box:
        box.run("groupadd crew && useradd --create-home --groups crew newcomer", check=True)
        assert box.run("id -Gn; echo $HOME", user="newcomer").stdout == (
            "newcomer crew\n/home/newcomer\n"
        )
        assert box.run("su newcomer -c 'id -un'").stdout == "newcomer\n"
        assert box.run("cat /etc/shadow", user="newcomer").exit_code == 1
        with pytest.raises(PermissionError):
            box.files.as_user("newcomer").read_bytes("/etc/shadow")
        box.run("mkdir -p ~/a/b && chmod 0 ~/a/b ~/a", user="newcomer", check=True)
