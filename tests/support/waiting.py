import time


def wait_until(condition, what, timeout=60.0):
    """Return the condition's first true value, or fail naming what never happened."""
    start = time.monotonic()
    while not (value := condition()):
        waited = time.monotonic() - start
        assert waited < timeout, f"{what} didn't happen within {timeout} s"
        # Looking costs the CPU that what we wait for needs, so a long wait looks less often.
        time.sleep(min(0.01 + waited / 20, 0.25))
    return value
