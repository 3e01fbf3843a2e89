"""A small job with a real finding, run in several ways, and hosts that are network namespaces."""

import contextlib
import os
import subprocess
import sys
import time
from dataclasses import replace

import execnet.script.socketserver
import pytest

from inferdiff.core.options import Options
from inferdiff.plugin.launch import run_suites
from records import ROOT, stored

CHECKS = ("chunked_prefill_equals_whole", "cache_equals_no_cache[dynamic]", "prompts_match_the_reference")
JOB = Options(models=("tiny:llama", "tiny:mamba"), checks=CHECKS, dtypes=("float32",), device="cpu", diagnose=0)
FLAGS = [
    *(f"--inferdiff-model={model}" for model in JOB.models),
    *(f"--inferdiff-check={check}" for check in CHECKS),
    *("--inferdiff-dtype=float32", "--inferdiff-device=cpu", "--inferdiff-diagnose=0"),
    *("-o", "addopts=--import-mode=importlib"),  # without this repository's acceptance of Mamba's fault
    *("-p", "no:cacheprovider"),
]


def in_this_process(out, **changes):
    return run_suites(replace(JOB, out=out, **changes))


def start_pytest(out, *arguments, plugin=None, before=(), **how):
    """``plugin`` is the source of one that the controller and its workers load."""
    path = os.environ.get("PYTHONPATH", "")
    if plugin:
        (out.parent / "spy.py").write_text(plugin)
        arguments, path = (*arguments, "-p", "spy"), os.pathsep.join([str(out.parent), path])
    command = [*before, sys.executable, "-m", "pytest", "suites", *FLAGS, f"--inferdiff-out={out}", *arguments]
    environment = os.environ | {"PYTHONPATH": path, "NOTES": str(out.parent)}
    return subprocess.Popen(
        command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **how
    )


def run_pytest(out, *arguments, **how):
    with start_pytest(out, *arguments, **how) as process:
        try:
            printed = process.communicate(timeout=600)[0]
        finally:
            process.kill()
    assert "INTERNALERROR" not in printed, printed
    return process.returncode, printed


def verdicts_in(*folders):
    """With the inputs and the amount of evidence, and as a list, in which a doubled result shows."""
    names = ("model", "check", "engine", "device", "dtype", "verdict", "kind", "input", "cases", "positions")
    return sorted([result[name] for name in names] for folder in folders for result in stored(folder))


def wait_until(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


_SERVE = """
import runpy, socket, subprocess, sys
name, hidden, *sys.argv = sys.argv[1:]
socket.sethostname(name)
subprocess.run(["mount", "-t", "tmpfs", "none", hidden], check=True)
runpy.run_path(sys.argv[0], run_name="__main__")
"""


class Network:
    """The controller and each host have a namespace, so nothing listens on this machine's own network."""

    def __init__(self, stack, hidden):
        self._stack, self._hidden = stack, hidden
        self.servers = {}
        self._controller = self._namespace("controller")
        self.enter = ("ip", "netns", "exec", self._controller)

    def add_host(self, name, **environment):
        """Returns its ``--tx``. The host does not see the hidden folder."""
        space, net = self._namespace(name), f"10.0.{len(self.servers)}"
        _ip("-n", self._controller, "link", "add", name, "type", "veth", "peer", "name", "eth0", "netns", space)
        for where, link, address in ((self._controller, name, f"{net}.1/24"), (space, "eth0", f"{net}.2/24")):
            _ip("-n", where, "address", "add", address, "dev", link)
            _ip("-n", where, "link", "set", link, "up")
        command = ["ip", "netns", "exec", space, "unshare", "--uts", sys.executable, "-u", "-c", _SERVE, name]
        command += [self._hidden, execnet.script.socketserver.__file__, f"{net}.2:8888"]
        server = subprocess.Popen(command, cwd="/", env=os.environ | environment, stdout=subprocess.PIPE, text=True)
        self.servers[name] = self._stack.enter_context(server)
        self._stack.callback(server.kill)
        if "Accept loop" not in server.stdout.readline():
            pytest.skip("a host cannot get a name and a file system of its own here")
        return f"socket={net}.2:8888"

    def _namespace(self, name):
        space = f"inferdiff-{os.getpid()}-{name}"
        _ip("netns", "add", space)
        self._stack.callback(subprocess.run, ["ip", "netns", "delete", space], check=True)
        return space


@contextlib.contextmanager
def network(hidden):
    with contextlib.ExitStack() as stack:
        yield Network(stack, hidden)


def _ip(*arguments):
    try:
        subprocess.run(["ip", *arguments], check=True, capture_output=True, text=True)
    except (OSError, subprocess.CalledProcessError) as error:
        pytest.skip(f"hosts are network namespaces, which need root and iproute2: {getattr(error, 'stderr', error)}")
