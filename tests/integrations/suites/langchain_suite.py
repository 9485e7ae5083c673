"""LangChain's sandbox suite, unchanged."""

import os

import pytest
from langchain_tests.integration_tests import SandboxIntegrationTests

from sandlease import Sandbox
from sandlease.integrations.deepagents import SandleaseBackend

OUTDATED = {
    "test_write_existing_file_fails",
    "test_glob",
    "test_glob_basic_pattern",
    "test_glob_with_directories",
    "test_glob_hidden_files_explicitly",
    "test_glob_with_character_class",
    "test_glob_with_question_mark",
}
REASON = "since deepagents 0.7, its own write overwrites, and its glob gives files' absolute paths"


@pytest.fixture(autouse=True)
def _expect_the_outdated_to_fail(request):
    if request.node.originalname in OUTDATED:
        request.applymarker(pytest.mark.xfail(reason=REASON, strict=True, raises=AssertionError))


class TestSandlease(SandboxIntegrationTests):
    @pytest.fixture(scope="class")
    @classmethod
    def sandbox(cls):
        with Sandbox.ephemeral(image=os.environ["DEBIAN"], user="app") as box:
            yield SandleaseBackend(box)
