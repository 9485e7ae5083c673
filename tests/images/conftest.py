import os
import tarfile

import anyio
import pytest

from sandlease.images import IdMap, ImageStore
from sandlease.model.image import parse_image
from tests.support.docker import dockerd  # noqa: F401
from tests.support.registry import Registry


class Store:
    """An image store, called as a provider calls it, but without `await`."""

    ids = IdMap(((0, os.getuid(), 1),), ((0, os.getgid(), 1),))

    def __init__(self, home):
        self.home = home
        self.store = ImageStore(home)

    def resolve(self, image):
        return anyio.run(self.store.resolve, parse_image(image))

    def unpack(self, image):
        return anyio.run(self.store.unpack, self.resolve(image), self.ids)

    def tree(self, image):
        """Each path in the image: a file's bytes, a symlink's target, or None."""
        flat = self.home.parent / "flat.tar"
        anyio.run(self.store.flatten, self.resolve(image), flat)
        with tarfile.open(flat) as tar:
            return {
                each.name: tar.extractfile(each).read()
                if each.isfile() or each.islnk()
                else each.linkname or None
                for each in tar
            }

    def files(self):
        """Every file that the store holds, and its size."""
        paths = (self.home / "images").rglob("*")
        return {path: path.lstat().st_size for path in paths if not path.is_dir()}


@pytest.fixture
def store(home):
    return Store(home)


@pytest.fixture(autouse=True)
def docker_config(tmp_path, monkeypatch):
    """The logins and mirrors of whoever runs the tests stay out of them."""
    folder = tmp_path / "docker"
    folder.mkdir()
    (folder / "config.json").write_text("{}")
    monkeypatch.setenv("DOCKER_CONFIG", str(folder))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    # Podman and Buildah insist on the files that these name.
    (tmp_path / "auth.json").write_text("{}")
    (tmp_path / "registries.conf").touch()
    monkeypatch.setenv("REGISTRY_AUTH_FILE", str(tmp_path / "auth.json"))
    monkeypatch.setenv("CONTAINERS_REGISTRIES_CONF", str(tmp_path / "registries.conf"))
    return folder / "config.json"


@pytest.fixture(scope="session")
def registry(tmp_path_factory):
    with Registry(tmp_path_factory.mktemp("registry"), users={"ada": "open:sesame"}) as registry:
        yield registry
