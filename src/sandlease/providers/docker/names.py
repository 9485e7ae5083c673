"""What our containers, images and volumes are called, and how they are told from others."""

from collections.abc import Mapping

from sandlease.contract import Ref

KEY = "sandlease.key"
LEDGER = "sandlease.ledger"
ISOLATION = "sandlease.isolation"
IMAGE_USER = "sandlease.image-user"

PREFIX = "sandlease-"
REPOSITORY = "localhost/sandlease"


def labels(ref: Ref) -> dict[str, str]:
    return {KEY: ref.key, LEDGER: ref.ledger}


def carries(found: Mapping[str, str] | None, ref: Ref) -> bool:
    return labels(ref).items() <= (found or {}).items()


def name(ref: Ref) -> str:
    return PREFIX + ref.key


def helper_name(ref: Ref) -> str:
    """A container that never runs, and is there only while a sandbox's drives are looked at."""
    return f"{name(ref)}_helper"


def snapshot_name(snapshot: Ref) -> str:
    return f"{REPOSITORY}/snapshot:{snapshot.key}"
