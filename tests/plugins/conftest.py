import os
import subprocess
import sys
import zipfile

import pytest

from tests.support.requirements import require_modules, require_programs


@pytest.fixture(scope="module")
def site_packages(tmp_path_factory, pytestconfig):
    """A folder with examples/provider installed in it, on our path and on our children's."""
    require_modules("hatchling")
    require_programs("bwrap", "nsenter", "setpriv")
    folder = tmp_path_factory.mktemp("site-packages")
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", folder],
        cwd=pytestconfig.rootpath / "examples/provider",
        check=True,
    )
    (wheel,) = folder.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        patch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
        yield folder
