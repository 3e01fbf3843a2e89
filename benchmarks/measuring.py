"""What the benchmarks share: running a command under watch, and text to run it on."""

from __future__ import annotations

import contextlib
import itertools
import subprocess
import sysconfig
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import psutil


@dataclass(frozen=True)
class Run:
    seconds: float
    peak: float
    """GB in memory, of the process and its children together."""
    output: str


def measure(*command: object) -> Run:
    """Exit code 1 is a finding, and so no failure of the run."""
    words, start, peak = [*map(str, command)], time.perf_counter(), 0
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        with psutil.Popen(words, stdout=output, stderr=subprocess.STDOUT) as run:
            while run.poll() is None:
                with contextlib.suppress(psutil.NoSuchProcess):
                    peak = max(peak, sum(each.memory_info().rss for each in [run, *run.children()]))
                time.sleep(0.1)
        seconds = time.perf_counter() - start
        output.seek(0)
        said = output.read()
    if run.returncode not in (0, 1):
        raise SystemExit(f"This failed: {' '.join(words)}\n{said[-2000:]}")
    return Run(seconds, peak / 1e9, said)


def write_corpus(path: Path, megabytes: float) -> None:
    """The source of the running Python's standard library."""
    sources = sorted(p for p in Path(sysconfig.get_path("stdlib")).rglob("*.py") if "site-packages" not in p.parts)
    with path.open("w", encoding="utf-8") as corpus:
        for source in itertools.takewhile(lambda _: corpus.tell() < megabytes * 1e6, itertools.cycle(sources)):
            corpus.write(source.read_text(encoding="utf-8", errors="replace").replace("\0", ""))
