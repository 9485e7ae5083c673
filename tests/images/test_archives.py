import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from sandlease.errors import ImageRefused
from sandlease.model.image import Image
from tests.support.images import (
    COMPRESS,
    INDEX,
    NATIVE,
    add_blob,
    add_image,
    add_index,
    archive_files,
    digest,
    layer,
    symlink,
    write_archive,
)

LAYERS = [layer({"a": "1"}), layer({"b": "2"})]
TREE = {"a": b"1", "b": b"2"}


def oci_layout(**options):
    files = archive_files(LAYERS, **options)
    del files["manifest.json"]
    return files


def old_docker_save():
    """As Docker wrote it up to version 24, with a symlink for a layer that occurs twice."""
    diff_ids = [digest(tar) for tar in [*LAYERS, LAYERS[0]]]
    config = json.dumps({"os": "linux", "architecture": NATIVE, "rootfs": {"diff_ids": diff_ids}})
    name = digest(config.encode()).removeprefix("sha256:") + ".json"
    listed = {"Config": name, "RepoTags": None, "Layers": [f"{n}/layer.tar" for n in "123"]}
    return {
        "./1/layer.tar": LAYERS[0],
        "./2/layer.tar": LAYERS[1],
        "./3/layer.tar": symlink("../1/layer.tar"),
        name: config,
        "manifest.json": json.dumps([listed]),
    }


def write_folder(path, files):
    for name, data in files.items():
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        (path / name).write_bytes(data)
    return path


@pytest.fixture
def pack(tmp_path):
    def pack(files, compression=""):
        (tmp_path / "image").write_bytes(COMPRESS[compression](layer(files)))
        return Image.from_archive(tmp_path / "image")

    return pack


@pytest.mark.parametrize("compression", COMPRESS)
@pytest.mark.parametrize(
    "files",
    [old_docker_save(), archive_files(LAYERS), oci_layout(compression="zstd")],
    ids=["old docker save", "new docker save", "OCI layout"],
)
def test_each_layout_loads_in_each_compression(store, pack, files, compression):
    assert store.tree(pack(files, compression)) == TREE


def test_a_folder_loads_and_is_no_longer_needed(store, tmp_path):
    folder = write_folder(tmp_path / "layout", oci_layout(compression="gzip"))
    store.resolve(folder)
    for blob in (folder / "blobs/sha256").iterdir():
        blob.write_bytes(b"overwritten")
    assert store.tree(folder) == TREE


def test_a_folder_cant_name_files_outside_itself(store, tmp_path):
    files = archive_files(LAYERS[:1])
    (tmp_path / "outside.tar").write_bytes(LAYERS[0])
    listed = json.loads(files["manifest.json"])[0] | {"Layers": ["../outside.tar"]}
    files["manifest.json"] = json.dumps([listed]).encode()
    with pytest.raises(ImageRefused, match=r"lacks '\.\./outside\.tar'"):
        store.resolve(write_folder(tmp_path / "saved", files))


def test_a_rewritten_archive_is_loaded_again(store, tmp_path):
    assert store.tree(write_archive(tmp_path / "image.tar", LAYERS[:1])) == {"a": b"1"}
    assert store.tree(write_archive(tmp_path / "image.tar", LAYERS[1:])) == {"b": b"2"}


def test_using_an_archive_doesnt_redefine_the_name_inside_it(store, tmp_path):
    store.resolve(write_archive(tmp_path / "image.tar", LAYERS, tag="localhost/trusted:1"))
    assert store.store.cached(Image.from_registry("localhost/trusted:1")) is None


def test_the_native_image_is_found_in_a_nested_index(store, pack):
    files = {}
    platforms = [add_image(files, LAYERS[:1], architecture="s390x"), add_image(files, LAYERS)]
    add_index(files, [add_blob(files, INDEX, {"schemaVersion": 2, "manifests": platforms})])
    assert store.tree(pack(files)) == TREE


def test_a_name_chooses_among_several_images(store, pack):
    one, two = (archive_files([LAYERS[n]], tag=f"localhost/app:{n}") for n in (0, 1))
    listed = json.loads(one["manifest.json"]) + json.loads(two["manifest.json"])
    archive = pack(one | two | {"manifest.json": json.dumps(listed)})
    with pytest.raises(ImageRefused, match=r"several images \(localhost/app:0, localhost/app:1"):
        store.resolve(archive)
    assert store.tree(archive | Image.from_registry("localhost/app:1")) == {"b": b"2"}
    assert store.tree(archive | Image.from_registry("localhost/app:0")) == {"a": b"1"}


def altered(files, old, new):
    return {name: data.replace(old, new) for name, data in files.items()}


@pytest.mark.parametrize(
    ("files", "reason"),
    [
        ({"bin/sh": "a root filesystem"}, "`docker save`, not `docker export`"),
        ({"manifest.json": "{"}, "manifest.json is malformed"),
        ({"manifest.json": "[]"}, "lists no image"),
        ({"index.json": '{"manifests": [{"digest": "sha256:../x", "size": 1}]}'}, "malformed"),
        ({"index.json": "[" * 100_000}, "malformed"),
        ({"manifest.json": " " * (9 << 20)}, "limit of 8 MiB"),
        (altered(oci_layout(), b"PATH=", b"PATH=."), "has the digest"),
        (altered(oci_layout(), LAYERS[0], layer({"a": "!"})), "has the digest"),
        (
            altered(oci_layout(compression="gzip"), b"\x1f\x8b\x08\0\0", b"\x1f\x8b\x08\0\1"),
            "digest",
        ),
        (oci_layout(diff_ids=[digest(LAYERS[0]), digest(b"other")]), "has the digest"),
        (oci_layout(diff_ids=[digest(LAYERS[0])]), "config lists another number"),
        (oci_layout(architecture="s390x"), f"'linux/s390x' only.*--platform linux/{NATIVE}"),
        (archive_files(LAYERS, architecture="s390x"), "'linux/s390x' only"),
    ],
)
def test_a_bad_archive_is_refused_and_leaves_nothing(store, pack, files, reason):
    with pytest.raises(ImageRefused, match=reason):
        store.resolve(pack(files))
    assert store.files() == {}


@pytest.mark.parametrize("compression", COMPRESS)
def test_a_truncated_archive_is_refused(store, tmp_path, compression):
    whole = COMPRESS[compression](layer(archive_files(LAYERS)))
    for length in (0, 10, len(whole) // 2):
        (tmp_path / "cut.tar").write_bytes(whole[:length])
        with pytest.raises(ImageRefused, match="truncated"):
            store.resolve(tmp_path / "cut.tar")
    assert store.files() == {}


@settings(
    max_examples=60,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
@given(
    compression=st.sampled_from(list(COMPRESS)), place=st.floats(0, 0.999), flip=st.integers(1, 255)
)
def test_a_flipped_byte_is_refused_or_harmless(store, tmp_path, compression, place, flip):
    data = bytearray(COMPRESS[compression](layer(oci_layout(compression="gzip"))))
    data[int(place * len(data))] ^= flip
    path = tmp_path / f"{digest(data)[-12:]}.tar"
    path.write_bytes(data)
    try:
        tree = store.tree(path)
    except ImageRefused:
        return
    assert tree == TREE
