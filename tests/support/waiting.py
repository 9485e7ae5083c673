import time


def wait_until(condition, what, timeout=30.0):
    """Return the condition's first true value, or fail naming what never happened."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"{what} didn't happen within {timeout} s"
        time.sleep(0.01)
    return value
