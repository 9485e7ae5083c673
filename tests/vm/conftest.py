from tests.support.vm import vm_provider  # noqa: F401
