"""Each form of image is loaded into the VM."""

import shlex

import pytest

from sandlease import Image, NoProviderAvailable, Sandbox
from sandlease.contract import Accepts
from sandlease.providers.vm import VmProvider
from tests.support import images
from tests.support.namespaces import Namespaces
from tests.support.registry import Registry
from tests.support.requirements import require_programs, require_root


def test_it_accepts_every_form_without_declaring_any():
    assert VmProvider.sandbox_accepts is Accepts.LOADABLE
    assert not VmProvider._declares_accepts


def test_an_archive_keeps_its_owners_modes_and_settings(vm_provider, tmp_path):
    long_name = "srv/" + "é" * 120
    layers = [
        images.busybox_layer(),
        images.layer({"srv/old": "x", "etc/group": "app:x:1000:\nstaff:x:50:app\n"}),
        images.layer(
            {
                "srv/.wh.old": "",
                "srv/tool": images.file("x", mode=0o4750, uid=1234, gid=50),
                "srv/link": images.symlink("/srv/tool"),
                long_name: "long",
            }
        ),
    ]
    archive = tmp_path / "image.tar"
    images.write_archive(
        archive, layers, Env=["A=image"], User="app", WorkingDir="/srv/app", Cmd=["serve"]
    )
    with Sandbox.ephemeral(provider=vm_provider, image=archive) as box:
        assert list(box.image_command) == ["serve"]
        said = box.run("touch made && echo $PWD $A $HOME $(id -un) $(id -G)", check=True).stdout
        assert said == "/srv/app image /home/app app 1000 50\n"
        found = {entry.name: entry for entry in box.files.list("/srv")}
        assert set(found) == {"app", "tool", "link", "é" * 120}
        assert (found["tool"].mode, found["tool"].uid, found["tool"].gid) == (0o4750, 1234, 50)
        assert found["link"].target == "/srv/tool"
    with pytest.raises(NoProviderAvailable, match="no user or group 'absent'"):
        Sandbox.create(provider=vm_provider, image=archive, user="absent")


def test_a_name_is_pulled_and_the_image_needs_no_shell(vm_provider, tmp_path):
    with Registry(tmp_path) as registry:
        name = registry.push(images.one_binary_archive(), "team/one:1")
        with Sandbox.ephemeral(provider=vm_provider, image=name) as box:
            box.files.write("notes/a", "text")
            assert box.run(["/busybox", "ln", "-s", "a", "notes/b"]).exit_code == 0
            assert {entry.target for entry in box.files.list("notes")} == {None, "a"}
            result = box.run("true")
            assert result.exit_code == 127
            assert "/bin/sh" in result.stderr


@pytest.fixture
def buildah(tmp_path, monkeypatch):
    """The only builder that works, with storage of its own."""
    require_root()
    require_programs("buildah", "nsenter")
    (engine := tmp_path / "engine").mkdir()
    (programs := tmp_path / "bin").mkdir()
    # The rest of PATH stays, since a QEMU found elsewhere would need its own probe and template.
    for other in ("docker", "podman"):
        (programs / other).write_text("#!/bin/sh\necho not this one; exit 1\n")
        (programs / other).chmod(0o755)
    with Namespaces(engine) as namespaces:
        enter = shlex.join(map(str, namespaces.command("env")))
        (programs / "buildah").write_text(
            "#!/bin/sh\nexport PATH=/usr/bin:/usr/sbin:/bin:/sbin BUILDAH_ISOLATION=chroot\n"
            f'exec {enter} -C "$PWD" buildah --storage-driver vfs "$@"\n'
        )
        (programs / "buildah").chmod(0o755)
        monkeypatch.setenv("PATH", str(programs), prepend=":")
        yield


def test_a_context_is_built(vm_provider, buildah, tmp_path):
    (context := tmp_path / "context").mkdir()
    (context / "base.tar").write_bytes(images.busybox_layer())
    (context / "main").write_text("copied\n")
    (context / "Dockerfile").write_text("FROM scratch\nADD base.tar /\nCOPY main /app/\nENV B=1\n")
    with Sandbox.ephemeral(provider=vm_provider, image=Image.from_context(context)) as box:
        assert box.run("cat /app/main; echo $B").stdout == "copied\n1\n"
