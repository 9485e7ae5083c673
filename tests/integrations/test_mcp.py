import subprocess
import sys

from tests.integrations.frameworks import documented
from tests.support.images import busybox_archive

FRAMEWORK = "mcp"


def test_a_real_client_drives_the_server(framework):
    framework.write({"settings.json": documented('{\n  "mcpServers"', busybox_archive())})
    assert framework.run_suite("mcp_cases.py").keys() == {"passed"}


def test_without_the_sdk_the_command_says_what_to_install():
    program = "import sys; sys.modules['mcp'] = None; from sandlease.cli import main; main()"
    done = subprocess.run([sys.executable, "-c", program, "mcp"], capture_output=True, text=True)
    assert done.returncode == 125
    assert "pip install '.[mcp]'" in done.stderr
