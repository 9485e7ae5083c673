"""Where state and settings live."""

import os
from pathlib import Path

import platformdirs

from sandlease.errors import InvalidSettings

# A user in a bare container may have no home, and so has none of the files that one would hold.
_NO_HOME = Path("/nonexistent")


def state_home() -> Path:
    try:
        chosen = os.environ.get("SANDLEASE_HOME") or platformdirs.user_state_dir("sandlease")
        return Path(chosen).expanduser().resolve()
    except RuntimeError as error:
        raise InvalidSettings(
            f"there is no folder for state ({error}): set SANDLEASE_HOME to an absolute path"
        ) from None


def settings_file() -> Path:
    if chosen := os.environ.get("SANDLEASE_CONFIG"):
        return path_to_read(chosen)
    try:
        return platformdirs.user_config_path("sandlease") / "sandlease.toml"
    except RuntimeError:
        return _NO_HOME / "sandlease.toml"


def path_to_read(path: str) -> Path:
    """With its `~` expanded."""
    try:
        return Path(path).expanduser()
    except RuntimeError:
        return _NO_HOME / path
