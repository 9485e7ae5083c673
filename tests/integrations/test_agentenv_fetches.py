from tests.support.images import busybox_layer, write_archive

FRAMEWORK = "agentenv"


def test_a_stored_archive_is_fetched_once(framework):
    serve = ["httpd", "-f", "-p", "8000", "-h", "/home"]
    write_archive(framework.folder / "agent.tar", [busybox_layer()], Cmd=serve)
    assert framework.run_suite("agentenv_fetch_cases.py") == {"passed": 1}
