"""This machine: its folders, processes and sockets. Portable beyond Linux, but not to Windows."""

import sys

# Not at the package's top, which pytest imports for every suite wherever Sandlease is installed.
if sys.platform == "win32":
    raise ImportError(
        "Sandlease needs Linux or macOS, whichever provider it uses. On Windows, run it in WSL 2: "
        "`wsl --install`, and then install Sandlease in that Linux"
    )
