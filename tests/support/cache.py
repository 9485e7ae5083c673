"""Where the scripts in .ci/install put what the tests need."""

import os
from pathlib import Path

CACHE = Path(os.environ.get("SANDLEASE_TEST_CACHE", "/var/tmp/sandlease-test-cache"))
