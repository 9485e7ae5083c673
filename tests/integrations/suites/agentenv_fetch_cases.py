import asyncio
import os
from pathlib import Path

from agent_env.artifact.artifacts.docker_image import DockerImageArtifact
from agent_env.config import get_config
from agent_env.providers.sandbox_providers import build_sandbox_provider

from sandlease import Sandbox

FETCHED = Path(os.environ["SANDLEASE_HOME"], "agentenv")


def identity_of(file):
    return file, file.stat().st_ino, file.stat().st_ctime_ns


async def image_of_a_new_sandbox(artifact):
    provider = build_sandbox_provider("sandlease")
    await provider.prepare_image(artifact)
    container = await provider.create_sandbox(image_name="agent", port=8000, env={})
    await container.terminate()
    return identity_of(Path(Sandbox.get(container.sandbox_id).image))


def test_sandboxes_share_one_copy_of_an_archive_and_stale_copies_go():
    stale, recent = FETCHED / "stale", FETCHED / "recent"
    for folder in (stale, recent):
        folder.mkdir(parents=True)
    os.utime(stale, (0, 0))
    url = get_config().get_object_store().put_file("once.tar", "agent.tar", "application/gzip")
    artifact = DockerImageArtifact(
        id="once", version=1, description="", image_name="agent", tar_gz_object_url=url
    )

    async def two_at_once_and_one_more():
        pair = await asyncio.gather(*(image_of_a_new_sandbox(artifact) for _ in range(2)))
        return {*pair, await image_of_a_new_sandbox(artifact)}

    assert len(asyncio.run(two_at_once_and_one_more())) == 1
    assert (stale.exists(), recent.exists()) == (False, True)
