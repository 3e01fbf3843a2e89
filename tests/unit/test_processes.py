"""A child process says how it ended, and neither it nor a descendant outlives its parent."""

import contextlib
import os
import signal
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest

from inferdiff.core.processes.channel import Channel
from inferdiff.core.processes.child import Child, Exit

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux shows the descendants outside a group")

WITH_DESCENDANTS = """
import os, pathlib, signal, subprocess, sys, time
signal.signal(signal.SIGINT, signal.default_int_handler)
deaf = ["sh", "-c", "trap '' INT TERM; exec sleep 600"]
descendants = [subprocess.Popen(deaf, start_new_session=leaves_the_group) for leaves_the_group in (False, True)]
try:
    pathlib.Path("draft").write_text(f"{os.getpid()} {descendants[0].pid} {descendants[1].pid}")
    os.rename("draft", "pids")
    time.sleep(600)
except KeyboardInterrupt:
    pathlib.Path("report").touch()
"""
PARENT = """
import signal, sys, time
from inferdiff.core.processes.child import Child
signal.signal(signal.SIGINT, signal.default_int_handler)
child = {}
time.sleep(600)
"""


def python(code, **how):
    return Child.start([sys.executable, "-S", "-c", code], **how)


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()


def started_in(folder):
    assert eventually((folder / "pids").exists)
    return [psutil.Process(int(pid)) for pid in (folder / "pids").read_text().split()]


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


@pytest.mark.parametrize(
    ("code", "expected"),
    [("sys.exit(3)", "exited with code 3"), ("os.kill(os.getpid(), 15)", "died of SIGTERM (Terminated")],
)
def test_a_child_says_how_it_ended_and_what_it_printed(code, expected):
    child = python(f"import os, sys; print('first', '.' * 9000, '\\nlast', file=sys.stderr, flush=True); {code}")
    assert str(child.wait(60)).startswith(expected)
    assert child.output().startswith("first")
    assert len(child.output()) < 5000
    assert child.last_line() == "last"


def test_a_command_that_cannot_start_leaves_no_watchdog(tmp_path):
    before = set(psutil.Process().children())
    with pytest.raises(FileNotFoundError):
        Child.start([tmp_path / "missing"])
    assert set(psutil.Process().children()) <= before


@on_linux
@pytest.mark.parametrize("grace", [0, 60])
def test_stopping_a_child_stops_its_descendants(grace, tmp_path):
    with python(WITH_DESCENDANTS, folder=tmp_path, grace=grace) as child:
        processes = started_in(tmp_path)
        assert child.wait(0.01) is None
        assert os.getpgid(processes[0].pid) != os.getpgrp()
    assert not any(map(is_alive, processes))
    assert (tmp_path / "report").exists() == (grace > 0)


def test_a_child_that_ignores_its_grace_is_killed():
    with Child.start(["sh", "-c", "trap '' INT; echo deaf; exec sleep 600"], grace=0.1) as child:
        assert eventually(child.output)
    assert child.wait(0) == Exit(-signal.SIGKILL)


@on_linux
def test_what_a_child_leaves_behind_is_killed():
    child = Child.start(["sh", "-c", "sleep 600 & echo $!"])
    assert child.wait(60) == Exit(0)
    with contextlib.suppress(psutil.NoSuchProcess):
        assert not is_alive(psutil.Process(int(child.last_line())))


@on_linux
@pytest.mark.parametrize(("ending", "grace"), [(signal.SIGKILL, 0), (signal.SIGKILL, 3), (signal.SIGINT, 0)])
def test_a_child_and_its_descendants_end_with_the_parent(ending, grace, tmp_path):
    parent_code = PARENT.format(f"Child.start([sys.executable, '-c', sys.argv[1]], grace={grace})")
    command = [sys.executable, "-c", parent_code, WITH_DESCENDANTS]
    with subprocess.Popen(command, cwd=tmp_path, start_new_session=True) as parent:
        try:
            processes = started_in(tmp_path)
        finally:
            os.killpg(parent.pid, ending)
    assert eventually(lambda: not any(map(is_alive, processes)))
    assert (tmp_path / "report").exists() == (grace > 0)


@on_linux
def test_a_forked_child_and_its_descendants_end_with_the_parent(tmp_path):
    parent_code = PARENT.format("Child.fork(exec, sys.argv[1], {})")
    with subprocess.Popen([sys.executable, "-c", parent_code, WITH_DESCENDANTS], cwd=tmp_path) as parent:
        try:
            processes = started_in(tmp_path)
        finally:
            parent.kill()
    assert eventually(lambda: not any(map(is_alive, processes)))


def test_a_channel_carries_more_than_its_buffer_and_tells_silence_from_death():
    echo = "from inferdiff.core.processes.channel import Channel as C; c = C.inherited({}); c.send(c.receive())"
    channel, far_end = Channel.pair()
    with far_end:
        child = Child.start([sys.executable, "-c", echo.format(far_end.fileno())], pass_fds=[far_end.fileno()])
    with child, channel:
        with pytest.raises(TimeoutError):
            channel.receive(time.monotonic() + 0.05)
        logits = np.arange(1_000_000, dtype=np.float32).reshape(4, -1)
        channel.send(logits)
        assert np.array_equal(channel.receive(), logits)
        with pytest.raises(EOFError):
            channel.receive()


def test_sending_to_a_process_that_does_not_read_ends_at_the_deadline():
    channel, far_end = Channel.pair()
    with channel, far_end, pytest.raises(TimeoutError):
        channel.send(bytes(10_000_000), time.monotonic() + 0.05)
