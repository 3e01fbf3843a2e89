"""What the benchmarks of launch commands share: a server that runs, a check of one, and a file of JSON lines."""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import urllib3

from from_tests import import_from_tests
from inferdiff.core.processes.child import Child
from inferdiff.engines.server.process import LOOPBACK, free_port

Row = dict[str, Any]

_LOCAL_AND_QUIET = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": LOOPBACK,
    "VLLM_LOOPBACK_IP": LOOPBACK,
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
}


@dataclass(frozen=True)
class Checked:
    exit_code: int | None
    results: list[Row]
    seconds: float
    cpu_seconds: float
    """Of inferdiff and the servers that it started."""
    output: str

    def as_row(self) -> Row:
        fields = ("suite", "check", "verdict", "multiples", "reason")
        return {
            "exit_code": self.exit_code,
            "seconds": self.seconds,
            "cpu_seconds": self.cpu_seconds,
            "results": [{field: result[field] for field in fields} for result in self.results],
            "error": None if self.exit_code in (0, 1) else self.output[-1000:],
        }

    @property
    def findings(self) -> list[Row]:
        return [result for result in self.results if result["verdict"] in ("diverged", "crashed")]


def check(
    arguments: Sequence[str],
    variables: Mapping[str, str],
    keep: Path | None = None,
    meanwhile: Callable[[psutil.Process], None] | None = None,
) -> Checked:
    """Runs ``inferdiff check``. ``meanwhile`` gets its process again and again, for as long as it runs."""
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile("w+", errors="replace") as output:
        out = keep or Path(scratch, "out")
        command = [sys.executable, "-m", "inferdiff", "check", "--out", str(out), *arguments]
        start = time.monotonic()
        cpu_before = _cpu_of_children()
        with psutil.Popen(command, env=_environment(variables), stdout=output, stderr=output) as process:
            try:
                while meanwhile and process.poll() is None:
                    meanwhile(process)
                process.wait()
            finally:
                if process.poll() is None:
                    process.terminate()
        output.seek(0)
        printed = output.read()
        if keep and keep.is_dir():
            keep.with_name(f"{keep.name}.txt").write_text(printed)
        seconds = round(time.monotonic() - start, 1)
        cpu_seconds = round(_cpu_of_children() - cpu_before, 1)
        return Checked(process.returncode, read_rows(out / "results.jsonl"), seconds, cpu_seconds, printed)


@contextlib.contextmanager
def serving(command: Sequence[str], variables: Mapping[str, str]) -> Iterator[str]:
    """Starts llama-server or vLLM on loopback, and yields its URL."""
    port = free_port()
    url = f"http://{LOOPBACK}:{port}"
    words = [*command, "--host", LOOPBACK, "--port", str(port)]
    with Child.start(words, environment=_environment(variables)) as server:
        while not is_ready(url):
            if server.wait(0.1):
                raise SystemExit(f"This did not start: {' '.join(words)}\n{server.output()[-3000:]}")
        yield url


def is_ready(url: str) -> bool:
    with contextlib.suppress(urllib3.exceptions.HTTPError):
        return urllib3.request("GET", f"{url}/health", retries=False, timeout=5).status == 200
    return False


def read_rows(path: Path) -> list[Row]:
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def append_row(path: Path, row: Row) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as rows:
        rows.write(json.dumps(row) + "\n")


def add_shard_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--shard", type=_shard, default=(1, 1), metavar="K/N", help="every Nth run, from the Kth")


def add_fault_flags(parser: argparse.ArgumentParser) -> None:
    text = "faults with one of these in their name or their engine's, or held-out for those"
    parser.add_argument("--only", nargs="+", default=[""], metavar="TEXT", help=text)
    add_shard_flag(parser)
    parser.add_argument("--model", choices=["smol", "speaker"], help="in place of each fault's own family")


def chosen_faults(given: argparse.Namespace) -> list[Any]:
    catalogue = import_from_tests("faults.with_flags")
    labels = {fault: f"{name} {fault.engine.name}" for name, fault in catalogue.CATALOGUE.items()}
    labels |= {fault: f"{name} {fault.engine.name} held-out" for name, fault in catalogue.HELD_OUT.items()}
    chosen = [fault for fault, label in labels.items() if any(text in label for text in given.only)]
    if not chosen:
        raise SystemExit(f"No fault has {' or '.join(given.only)} in its name.")
    first, shards = given.shard
    return [fault.on_family(given.model) if given.model else fault for fault in chosen[first - 1 :: shards]]


def _shard(text: str) -> tuple[int, int]:
    first, shards = map(int, text.split("/"))
    if not 1 <= first <= shards:
        raise argparse.ArgumentTypeError("K must be from 1 to N")
    return first, shards


def _environment(variables: Mapping[str, str]) -> dict[str, str]:
    return {**os.environ, **_LOCAL_AND_QUIET, **variables}


def _cpu_of_children() -> float:
    times = os.times()
    return times.children_user + times.children_system
