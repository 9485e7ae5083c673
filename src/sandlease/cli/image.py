"""`image`, and the progress bars that every command shows while it waits for one."""

from __future__ import annotations

import contextlib
import io
import shutil
import sys
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from sandlease.cli.output import json_option, print_json, print_table, relative

if TYPE_CHECKING:
    from rich.progress import Progress, TaskID

    from sandlease.images import ImageStore, StoredImage
    from sandlease.images.inventory import ImageInfo
    from sandlease.images.progress import Step


@click.group()
def image() -> None:
    """The cache of images that `local` and `vm` run."""


@image.command()
@click.argument("names", nargs=-1, required=True)
@json_option
def pull(names: Sequence[str], as_json: bool) -> None:
    """Download images, or bring cached ones up to date."""
    from sandlease.api.runtime import wait

    with progress_bars():
        pulled = [wait(_store().pull(name)) for name in names]
    _report_added(pulled, as_json)


@image.command()
@click.argument(
    "archives",
    nargs=-1,
    required=True,
    type=click.Path(exists=True, allow_dash=True, path_type=Path),
)
@json_option
def load(archives: Sequence[Path], as_json: bool) -> None:
    """Load `docker save` output or OCI layouts, with their names. `-` is standard input."""
    from sandlease.api.runtime import wait
    from sandlease.images import intake

    loaded = []
    for archive in archives:
        with _as_file(archive) as path, progress_bars():
            loaded += wait(intake.load(_store().cache, path))
    _report_added(loaded, as_json)


@image.command()
@json_option
def ls(as_json: bool) -> None:
    """List cached images."""
    from sandlease.images import inventory

    _report(inventory.describe(_store().cache), as_json)


@image.command()
@click.argument("images", nargs=-1, required=True)
@json_option
def rm(images: Sequence[str], as_json: bool) -> None:
    """Remove images, by name or id, that no sandbox or snapshot uses."""
    from sandlease.api.runtime import wait
    from sandlease.cli.sandboxes import remove_each
    from sandlease.images import inventory

    removed: list[ImageInfo] = []
    try:
        with contextlib.redirect_stdout(io.StringIO() if as_json else sys.stdout):
            remove_each(
                images, lambda each: removed.append(wait(inventory.remove(_store().cache, each)))
            )
    finally:
        if as_json:
            print_json(removed)


@image.command()
@click.option("--all", "-a", "named_too", is_flag=True, help="Also those that have a name.")
@json_option
def prune(named_too: bool, as_json: bool) -> None:
    """Remove images that have no name and that nothing uses, and list them."""
    from sandlease.api.runtime import wait
    from sandlease.images import inventory

    _report(wait(inventory.prune(_store().cache, named_too=named_too)), as_json)


@contextlib.contextmanager
def progress_bars() -> Iterator[None]:
    """Show the block's pulls, loads and builds, if stderr is a terminal."""
    if not sys.stderr.isatty():
        yield
        return
    from sandlease.images.progress import listening

    with contextlib.closing(_Bars()) as bars, listening(bars.update):
        yield


class _Bars:
    """On screen only while a step runs, so that they never mix with a command's output."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._display: Progress | None = None
        self._running: dict[Step, TaskID] = {}

    def update(self, step: Step) -> None:
        from rich.filesize import decimal

        with self._lock:
            self._display = self._display or _start_display()
            if step not in self._running:
                self._running[step] = self._display.add_task(step.title, total=step.total, size="")
            size = f"{decimal(step.done)} of {decimal(step.total)}" if step.total else ""
            self._display.update(self._running[step], completed=step.done, size=size)
            if step.finished:
                del self._running[step]
                if not self._running:
                    self.close()

    def close(self) -> None:
        if display := self._display:
            self._display = None
            display.stop()


def _start_display() -> Progress:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn

    display = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TextColumn("{task.fields[size]}"),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    )
    display.start()
    return display


def _store() -> ImageStore:
    from sandlease.host.paths import state_home
    from sandlease.images import ImageStore

    return ImageStore(state_home())


@contextlib.contextmanager
def _as_file(archive: Path) -> Iterator[Path]:
    """A pipe is copied first, since the limit on expansion needs the packed size."""
    import tempfile

    if str(archive) != "-" and (archive.is_file() or archive.is_dir()):
        yield archive
        return
    with click.open_file(archive, "rb") as pipe, tempfile.NamedTemporaryFile() as copy:
        shutil.copyfileobj(pipe, copy)
        copy.flush()
        yield Path(copy.name)


def _report_added(added: Sequence[StoredImage], as_json: bool) -> None:
    from sandlease.images import inventory

    ids = {each.id for each in added}
    _report([each for each in inventory.describe(_store().cache) if each.id in ids], as_json)


def _report(images: Sequence[ImageInfo], as_json: bool) -> None:
    if as_json:
        return print_json(images)
    from rich.filesize import decimal

    return print_table(
        ["ID", "NAME", "SIZE", "ADDED", "IN USE"],
        [
            (
                each.id.removeprefix("sha256:")[:12],
                ", ".join(each.names or each.paths),
                decimal(each.size),
                relative(each.added_at),
                "yes" if each.in_use else None,
            )
            for each in images
        ],
    )
