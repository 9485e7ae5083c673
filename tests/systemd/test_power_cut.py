"""What was acknowledged is there after SIGKILL to the machine's QEMU.

The filesystems write nothing back unasked, so the time that emulation takes saves nothing. One
case's flush can save an earlier one, so the two users go through the cases in opposite orders.
"""

import pytest

from tests.systemd.conftest import Home
from tests.systemd.places import ROOT_OVER_SSH, USER_OVER_SSH

# Anybody's fsync commits every new name, though not the contents: so a cache looks whole.
COMMIT_NAMES = """
with open(Path(sys.argv[0]).with_name("other"), "w") as other:
    os.fsync(other.fileno())
"""
IMAGE = """
with Sandbox.ephemeral(image="/opt/tests/busybox.tar") as box:
    found = box.run("grep -c ^app: /etc/passwd; grep -q localhost /etc/hosts", check=True).stdout
with Sandbox.ephemeral() as box:
    found += box.run("id -un; grep -q localhost /etc/hosts", check=True).stdout
"""
CACHED_SETUP = """
with Sandbox.ephemeral(setup="echo kept >note", cache_setup=True) as box:
    found = box.files.read_text("note")
"""
WRITE = 'box.run("echo kept >note; sync note .", check=True)'
CASES = {
    "image": (IMAGE + COMMIT_NAMES, IMAGE, "1\nroot\n"),
    "cached setup": (CACHED_SETUP + COMMIT_NAMES, CACHED_SETUP, "kept\n"),
    "snapshot": (
        'box = Sandbox.create(setup="echo kept >note"); box.snapshot("base")',
        'found = Sandbox.create(snapshot="base").files.read_text("note")',
        "kept\n",
    ),
    "drive": (
        'Drive.create("data")',
        'found = Sandbox.create(drives=["data:/data"]).run("cd /data && pwd").stdout',
        "/data\n",
    ),
    "persistent sandbox": (
        f'box = Sandbox.create(name="dev", persistent=True); {WRITE}',
        'found = Sandbox.connect("dev").files.read_text("note")',
        "kept\n",
    ),
}
PLACES = {"root": ROOT_OVER_SSH, "user": USER_OVER_SSH}
EACH_IN_TURN = """
results = {{}}
for case, code in {cases!r}.items():
    found = None
    try:
        exec(code)
    except Exception as error:
        found = repr(error)
    results[case] = found
report(**results)
"""


def run_cases(machine, user, step):
    order = reversed(CASES) if user == "user" else CASES
    code = EACH_IN_TURN.format(cases={case: CASES[case][step] for case in order})
    return Home(machine, f"/var/tmp/cut/{user}").run(PLACES[user], code)


@pytest.fixture(scope="module")
def found_after_the_cut(machine):
    mount = """
        sysctl vm.dirty_writeback_centisecs=0 vm.dirty_background_ratio=90 vm.dirty_ratio=95
        for folder in /var/tmp/cut/{root,user}; do
            if ! test -e $folder; then
                mkdir -p $folder
                mke2fs -q -t ext4 $folder.disk 1G
            fi
            mount -o loop,commit=3600,noinit_itable $folder.disk $folder
            chmod 777 $folder
        done
        sync
    """
    machine.run(mount)
    for user in PLACES:
        stored = run_cases(machine, user, step=0)
        assert all(found in (None, CASES[case][2]) for case, found in stored.items()), stored
    machine.cut_power()
    machine.boot()
    machine.run(mount)
    return {user: run_cases(machine, user, step=1) for user in PLACES}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("user", PLACES)
def test_it_is_whole_after_a_power_cut(found_after_the_cut, user, case):
    assert found_after_the_cut[user][case] == CASES[case][2]
