"""Warm claims on `local`, and how claims, listings and the idle warden grow with the ledger."""

import contextlib
import os
import sqlite3
import statistics
import time
from pathlib import Path

import psutil
from measure import medians, scratch_home

from sandlease import Pool, Sandbox

IDLE_SECONDS = 31  # long enough to hold one round of the warden's housekeeping


def claim_ms(pool):
    """Each claim is made on a full pool whose warden has gone back to sleep."""
    times = []
    for _ in range(40):
        pool.wait()
        time.sleep(0.15)
        start = time.perf_counter()
        box = pool.acquire()
        times.append((time.perf_counter() - start) * 1000)
        box.release()
    return statistics.median(times)


def busy_claims():
    """Claims with no rest, so that the warden's refills want the same cores and ledger."""
    pool = Pool.apply("busy", size=50)
    times = []
    for _ in range(5):
        pool.wait()
        with contextlib.ExitStack() as stack:
            for _ in range(50):
                start = time.perf_counter()
                stack.enter_context(pool.claim())
                times.append((time.perf_counter() - start) * 1000)
    pool.delete()
    median, mean = statistics.median(times), statistics.mean(times)
    print(f"50 claims in a row: median {median:.2f} ms, mean {mean:.2f} ms (target: 1 ms)")


def idle_cpu_percent(home):
    [lock] = Path(home).glob("wardens/*.lock")
    time.sleep(2)
    warden = psutil.Process(int(lock.read_text().split()[0]))
    before = sum(warden.cpu_times()[:2])
    time.sleep(IDLE_SECONDS)
    return (sum(warden.cpu_times()[:2]) - before) / IDLE_SECONDS * 100


def add_deleted_records(home, count):
    """Copies of a real one, since making that many would take a quarter of an hour."""
    with contextlib.closing(sqlite3.connect(Path(home, "ledger.db"), timeout=30)) as db, db:
        record = db.execute("SELECT * FROM sandboxes WHERE status = 'deleted'").fetchone()
        copies = ((f"sb-{number:012x}", *record[1:]) for number in range(count))
        db.executemany(f"INSERT INTO sandboxes VALUES ({','.join('?' * len(record))})", copies)


def main():
    os.environ["SANDLEASE_PROVIDER"] = "local"
    with scratch_home() as home, contextlib.ExitStack() as stack:
        busy_claims()
        pool = Pool.apply("bench", size=4)
        stack.callback(pool.delete, force=True)
        print(f"{'live':>6} {'deleted':>8} {'claim':>10} {'list all':>10} {'idle warden':>12}")
        made = 0
        for live, deleted in ((100, 0), (1000, 0), (1000, 100_000)):
            for _ in range(live - made):
                stack.enter_context(Sandbox.create())
            made = live
            if deleted:
                add_deleted_records(home, deleted)
            claim = claim_ms(pool)
            listing = medians(15, ls=lambda: list(Sandbox.list(page_size=1000)))["ls"]
            idle = idle_cpu_percent(home)
            print(
                f"{live:6} {deleted:8} {claim:7.2f} ms {listing:7.2f} ms {idle:10.2f} %", flush=True
            )


if __name__ == "__main__":
    main()
