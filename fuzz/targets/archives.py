"""The documents of an image archive: its config, manifest, index and `manifest.json`.

An input holds the four, apart by NULs. `$0` stands for the layer's digest, `$1` for the config's
and `$2` for the manifest's, so that a changed document still gets past verification.
"""

import hashlib
import io
import re
import tarfile
import tempfile
from pathlib import Path

from anyio import to_thread
from msgspec import structs

from fuzz.tools import synchronous
from sandlease.errors import ImageRefused
from sandlease.images import ImageStore, archives, export, manifests, reference, staging

PARSERS = [archives, export, manifests, reference, staging]

_TAG = reference.parse_reference("example.com/app:1")
_LAYER = tarfile.TarInfo("file").tobuf() + bytes(1024)
_SETTINGS = b'"config": {"Env": ["A=1"], "User": "app", "WorkingDir": "/", "Cmd": ["sh"]}'


def seeds():
    with tempfile.TemporaryDirectory() as folder:
        (layer := Path(folder, "layer")).write_bytes(_LAYER)
        path = Path(folder, "image.tar")
        _in_worker(export.write_archive, ImageStore(Path(folder)).cache, None, [layer], _TAG, path)
        with tarfile.open(path) as tar:
            written = [tar.extractfile(each).read() for each in tar]
    _, config, manifest, index, _, listing = written
    whole = b"\0".join([config, manifest, index, listing])
    for number, blob in enumerate(written[:3]):
        whole = whole.replace(_hex(blob), b"$%d" % number)
    whole = whole.replace(b'"config": {}', _SETTINGS + b', "history": [{}]')
    whole = re.sub(rb'"created": "[^"]*"', b'"created": ""', whole)  # so that a seeded run repeats
    platform = b'"platform": {"os": "linux", "variant": "v3"}, "annotations"'
    oci = whole.rpartition(b"\0")[0]
    return [whole, oci, oci.replace(b'"annotations"', platform)]


def check(data):
    files, blobs = {}, [_LAYER]
    for name, text in zip((None, None, "index.json", "manifest.json"), data.split(b"\0")):  # noqa: B905
        for number, blob in enumerate(blobs):
            text = text.replace(b"$%d" % number, _hex(blob))
        if name:
            files[name] = text
        else:
            blobs.append(text)
    files |= {f"blobs/sha256/{_hex(blob).decode()}": blob for blob in blobs}
    with tempfile.TemporaryDirectory() as folder:
        with tarfile.open(Path(folder, "in.tar"), "w") as tar:
            for name, content in files.items():
                member = tarfile.TarInfo(name)
                member.size = len(content)
                tar.addfile(member, io.BytesIO(content))
        _in_worker(_load_and_export, Path(folder))


def _load_and_export(folder):
    cache = ImageStore(folder).cache
    cache.create()
    (work := folder / "first").mkdir()
    try:
        (image, names), *_ = archives.load_all(staging.Staging(cache, work), folder / "in.tar")
    except ImageRefused:
        return
    assert names == [str(reference.parse_reference(name)) for name in names]
    assert "\0" not in "".join([*image.env, *image.env.values(), image.workdir or ""])
    cache.commit(work, [])
    assert image in cache.all_images()

    export.write_archive(cache, image, [], _TAG, folder / "out.tar")
    (work := folder / "second").mkdir()
    again = archives.load_one(staging.Staging(cache, work), folder / "out.tar")
    assert structs.replace(again, id=image.id, added_at=image.added_at) == image


@synchronous
async def _in_worker(function, *arguments):
    await to_thread.run_sync(function, *arguments)


def _hex(blob):
    return hashlib.sha256(blob).hexdigest().encode()
