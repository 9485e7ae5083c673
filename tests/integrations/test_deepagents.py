from tests.integrations.frameworks import documented
from tests.support.images import busybox_archive, debian_archive

FRAMEWORK = "deepagents"


def test_langchains_suite_passes_but_for_its_seven_outdated_tests(framework):
    framework.env["DEBIAN"] = debian_archive()
    outcomes = framework.run_suite("langchain_suite.py", "-o asyncio_mode=auto")
    assert outcomes == {"passed": 79, "pytest.xfail": 7}


def test_what_that_suite_leaves_out(framework):
    framework.env |= {"BUSYBOX": busybox_archive(), "DEBIAN": debian_archive()}
    framework.write({"example.py": documented("from sandlease import Sandbox", debian_archive())})
    assert framework.run_suite("deepagents_cases.py", "-o asyncio_mode=auto").keys() == {"passed"}
