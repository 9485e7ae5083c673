"""A folder to build, as a builder would be sent it. Everything here blocks."""

import functools
import hashlib
import os
import stat
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from sandlease.errors import ImageRefused
from sandlease.images.dockerignore import Ignore
from sandlease.model.image import Image

_OUTSIDE_DOCKERFILE = ".sandlease.Dockerfile"
_SENT = (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK)


class BuildContext:
    def __init__(self, image: Image) -> None:
        self.folder = Path(os.path.realpath(str(image.context)))
        dockerfile = Path(os.path.realpath(self.folder / image.dockerfile))
        if not os.path.isfile(dockerfile):
            raise ImageRefused(f"there is no {image.dockerfile} in {image.context}")
        inside = dockerfile.is_relative_to(self.folder)
        self.dockerfile = (
            str(dockerfile.relative_to(self.folder)) if inside else _OUTSIDE_DOCKERFILE
        )
        """Its path in the tar."""

        # Builders need these two even where they are ignored, and then drop them themselves.
        needed = {self.dockerfile: dockerfile}
        try:
            rules = ""
            for path in (Path(f"{dockerfile}.dockerignore"), self.folder / ".dockerignore"):
                if path.is_file():
                    rules = path.read_text("utf-8-sig")
                    needed[".dockerignore"] = path
                    break
            files = {name: (path, status) for name, path, status in self._walk(Ignore.parse(rules))}
            files |= {name: (str(path), path.stat()) for name, path in needed.items()}
        except UnicodeError:
            raise ImageRefused(f"{path} isn't UTF-8 text; save it as that") from None
        except OSError as error:
            raise _unreadable(error) from None
        self._files = sorted((name, path, status) for name, (path, status) in files.items())

    def digest(self) -> str:
        """Changes with names, modes and contents, and not with times, owners or location."""
        digest = hashlib.sha256(os.fsencode(self.dockerfile))
        try:
            for name, path, status in self._files:
                content = ""
                if stat.S_ISLNK(status.st_mode):
                    content = os.readlink(path)
                elif stat.S_ISREG(status.st_mode):
                    # A file that was just written may change again within one tick of its clock.
                    settled = time.time() - status.st_ctime > 2
                    content = _remembered_hash(path, stamp(status)) if settled else _hash(path)
                digest.update(os.fsencode(f"\0{name}\0{status.st_mode}\0{content}"))
        except OSError as error:
            raise _unreadable(error) from None
        return digest.hexdigest()

    def write_tar(self, file: IO[bytes]) -> None:
        import tarfile

        with tarfile.open(fileobj=file, mode="w|", bufsize=1 << 16) as tar:
            for name, path, status in self._files:
                member = tarfile.TarInfo(name)
                member.mode, member.mtime = stat.S_IMODE(status.st_mode), int(status.st_mtime)
                if stat.S_ISREG(status.st_mode):
                    member.size = status.st_size
                    with open(path, "rb") as content:
                        tar.addfile(member, content)
                    continue
                member.type = tarfile.DIRTYPE
                if stat.S_ISLNK(status.st_mode):
                    member.type, member.linkname = tarfile.SYMTYPE, os.readlink(path)
                tar.addfile(member)

    def _walk(self, rules: Ignore) -> Iterator[tuple[str, str, os.stat_result]]:
        pending = [("", rules)]
        while pending:
            prefix, outer = pending.pop()
            with os.scandir(self.folder / prefix) as entries:
                for entry in entries:
                    rules = outer.enter(entry.name)
                    if not rules.excluded:
                        status = entry.stat(follow_symlinks=False)
                        if stat.S_IFMT(status.st_mode) in _SENT:
                            yield prefix + entry.name, entry.path, status
                    if entry.is_dir(follow_symlinks=False) and (
                        not rules.excluded or (rules.may_include_more and os.access(entry, os.R_OK))
                    ):
                        pending.append((f"{prefix}{entry.name}/", rules))


def stamp(status: os.stat_result) -> str:
    """Changes whenever the file does. Nobody can set a ctime back."""
    return f"{status.st_ino}:{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"


def _hash(path: str) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@functools.lru_cache(maxsize=1 << 16)
def _remembered_hash(path: str, _stamp: str) -> str:
    return _hash(path)


def _unreadable(error: OSError) -> ImageRefused:
    return ImageRefused(f"the build context can't be read ({error}); list that in .dockerignore")
