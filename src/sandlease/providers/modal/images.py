"""Our images, as recipes for Modal's builder."""

from pathlib import Path

import modal

from sandlease.errors import ImageRefused
from sandlease.model.image import Image


def recipe_for(image: Image | None) -> modal.Image:
    if image is None:
        return modal.Image.debian_slim()
    if image.name:
        # The SDK pastes the name into a Dockerfile.
        if len(image.name.split()) != 1:
            raise ImageRefused(f"{image.name!r} is no image's name")
        base = modal.Image.from_registry(image.name)
    else:
        dockerfile = Path(image.context or "", image.dockerfile)
        if not dockerfile.is_file():
            raise ImageRefused(f"{dockerfile} doesn't exist")
        base = modal.Image.from_dockerfile(
            dockerfile, context_dir=image.context, ignore=_ignore_rules(image, dockerfile)
        )
    # Modal would run it, with our command as its arguments.
    return base.entrypoint([])


def _ignore_rules(image: Image, dockerfile: Path) -> list[str]:
    """Docker's. The SDK prefers a .dockerignore beside the Dockerfile, and misreads a BOM."""
    for path in (Path(f"{dockerfile}.dockerignore"), Path(image.context or "", ".dockerignore")):
        if path.is_file():
            try:
                return path.read_text("utf-8-sig").splitlines()
            except UnicodeError:
                raise ImageRefused(f"{path} isn't UTF-8 text; save it as that") from None
    return []
