from tests.support.requirements import require_programs


def give_a_builder(framework, archive):
    """Make Buildah, holding this base image, the only builder that the framework finds."""
    require_programs("buildah")
    wrapper = framework.home / "bin/buildah"
    wrapper.parent.mkdir()
    wrapper.write_text(
        f"#!/bin/sh\nPATH={framework.env['PATH']} BUILDAH_ISOLATION=chroot "
        'exec buildah --storage-driver overlay "$@"\n'
    )
    wrapper.chmod(0o755)
    framework.env["PATH"] = f"{framework.bin}:{wrapper.parent}"
    framework.run(f"buildah pull docker-archive:{archive}")
