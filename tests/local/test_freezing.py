"""A pause, a snapshot and a fork hold everything still, and no program can tell."""

import signal

import pytest

from sandlease import Sandbox
from tests.local.kernel import init_of, marker, sleeping
from tests.support.requirements import require_programs
from tests.support.waiting import wait_until


def pause(box):
    box.pause()
    box.resume()


def fork(box):
    for copy in box.fork(1):
        copy.destroy()


@pytest.fixture(params=[pause, fork])
def freeze(request):
    return request.param


def test_a_job_in_tmux_stays_in_the_foreground(freeze):
    require_programs("tmux")
    with Sandbox.ephemeral() as box:
        duration = marker()
        box.run(f"tmux new -d; tmux send 'sleep {duration}; echo $? >status' Enter", check=True)
        (job,) = wait_until(lambda: sleeping(duration), "the job's start")
        for _ in range(5):
            freeze(box)
        job.terminate()
        assert wait_until(lambda: box.run("cat status").stdout, "the job's end") == "143\n"


def test_gdb_does_not_halt(freeze):
    require_programs("gdb")
    with Sandbox.ephemeral() as box:
        duration = marker()
        gdb = box.spawn(["gdb", "-batch", "-ex", "run", "--args", "sleep", duration])
        (job,) = wait_until(
            lambda: [
                each
                for each in init_of(box.id).children(recursive=True)
                if each.name() == "sleep" and each.status() == "sleeping"
            ],
            "the program's start",
        )
        freeze(box)
        job.send_signal(signal.SIGUSR1)
        said = gdb.wait(timeout=60).stdout
        assert "received signal SIGUSR1" in said
        assert "SIGSTOP" not in said


WITNESS = """
import os, signal, subprocess, threading
heard = []
for number in (signal.SIGCONT, signal.SIGUSR1):
    signal.signal(number, lambda number, _: heard.append(number))
stopped = subprocess.Popen(["sleep", "600"])
stopped.send_signal(signal.SIGSTOP)
os.waitpid(stopped.pid, os.WUNTRACED)
def work():
    while not heard:
        subprocess.run(["sh", "-c", "echo >>beats"])
threads = [threading.Thread(target=work) for _ in range(3)]
for thread in threads:
    thread.start()
while not heard:
    threads[0].join(0.01)
news = os.waitpid(stopped.pid, os.WNOHANG | os.WUNTRACED | os.WCONTINUED)
print(*heard, news[0])
stopped.kill()
"""


def test_threads_and_their_children_stand_still_and_lose_no_signal():
    with Sandbox.ephemeral() as box:
        witness = box.spawn(["python3", "-c", WITNESS])
        wait_until(lambda: box.run("test -s beats").exit_code == 0, "the first beat")
        init = init_of(box.id)
        for _ in range(10):
            box.pause()
            states = {each.status() for each in init.children(recursive=True)}
            assert states <= {"tracing-stop", "zombie", "disk-sleep"}
            box.resume()
        box.pause()
        witness.signal(signal.SIGUSR1)
        box.resume()
        assert witness.wait(timeout=60).stdout == f"{signal.SIGUSR1:d} 0\n"
        assert Sandbox.get(box.id).errors == []


WITHOUT_ITS_MAIN_THREAD = """
import ctypes, os, signal, sys, threading, time
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCONT])
def work():
    while ") Z " not in open("/proc/self/stat").read():
        time.sleep(0.01)
    print("ready", flush=True)
    sys.stdin.readline()
    print(signal.sigpending(), flush=True)
    os._exit(0)
threading.Thread(target=work).start()
ctypes.CDLL(None).pthread_exit(None)
"""


def test_a_program_whose_main_thread_has_ended_gets_no_signal():
    with Sandbox.ephemeral() as box:
        program = box.spawn(["python3", "-c", WITHOUT_ITS_MAIN_THREAD], stdin=True)
        lines = program.stdout.lines()
        next(lines)
        pause(box)
        program.write("\n")
        assert next(lines).strip() == "set()"
