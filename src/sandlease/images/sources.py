"""Which of an image's forms to use, and how to know it again. Everything here blocks."""

import contextlib
import os
from collections.abc import Iterator

from sandlease.errors import ImageRefused, ProviderUnavailable, Unsupported
from sandlease.images.builders import NO_BUILDER, installed_builders
from sandlease.images.cache import Cache, Source, StoredImage
from sandlease.images.context import BuildContext, stamp
from sandlease.images.reference import parse_reference
from sandlease.model.image import Image


def look_up(cache: Cache, image: Image) -> tuple[Source, StoredImage | None]:
    """Forms on this machine come first, unless the archive is missing or nothing can build."""
    if image.archive and (os.path.exists(image.archive) or not (image.context or image.name)):
        with explained(image.archive):
            source = _archive_source(image.archive, image.name)
        return source, cache.find(source)
    if image.context:
        with explained(image.context):
            source = context_source(BuildContext(image))
            stored = cache.find(source)
            if stored or installed_builders():
                return source, stored
            if not image.name:
                raise ImageRefused(NO_BUILDER)
    source = name_source(str(image.name))
    return source, cache.find(source)


def name_source(name: str) -> Source:
    return Source("name", str(parse_reference(name)))


def context_source(context: BuildContext) -> Source:
    return Source("context", str(context.folder), context.digest())


def _archive_source(path: str, name: str | None) -> Source:
    try:
        files = [path]
        if os.path.isdir(path):  # Every other file in a layout is named by its digest.
            files = [f"{path}/{name}" for name in ("manifest.json", "index.json")]
            files = [file for file in files if os.path.exists(file)]
        elif not os.path.isfile(path):
            raise ImageRefused("there is no such file or folder")
        if not os.access(path, os.R_OK):
            raise ImageRefused("this user may not read it")
        stamps = " ".join(stamp(os.stat(file)) for file in files)
        return Source("archive", path, stamps, name or "")
    except OSError as error:
        raise ImageRefused(f"it can't be read: {error}") from None


@contextlib.contextmanager
def explained(image: object) -> Iterator[None]:
    """Say which image an error is about."""
    try:
        yield
    except Unsupported as error:
        raise ImageRefused(f"the image {image} is refused: {error}") from None
    except OSError as error:
        raise ProviderUnavailable(f"the image {image} couldn't be cached: {error}") from error
