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
    """Runs a command, and watches its time and memory. Exit code 1 is a finding, and so no failure of the run."""
    words = [str(word) for word in command]
    start = time.perf_counter()
    peak = 0
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        with psutil.Popen(words, stdout=output, stderr=subprocess.STDOUT) as run:
            while run.poll() is None:
                with contextlib.suppress(psutil.NoSuchProcess):
                    peak = max(peak, sum(process.memory_info().rss for process in [run, *run.children()]))
                time.sleep(0.1)
        seconds = time.perf_counter() - start
        output.seek(0)
        printed = output.read()
    if run.returncode not in (0, 1):
        raise SystemExit(f"This failed: {' '.join(words)}\n{printed[-2000:]}")
    return Run(seconds, peak / 1e9, printed)


def write_corpus(path: Path, megabytes: float) -> None:
    """Writes so much text, from the source of the running Python's standard library."""
    sources = sorted(p for p in Path(sysconfig.get_path("stdlib")).rglob("*.py") if "site-packages" not in p.parts)
    with path.open("w", encoding="utf-8") as corpus:
        for source in itertools.takewhile(lambda _: corpus.tell() < megabytes * 1e6, itertools.cycle(sources)):
            corpus.write(source.read_text(encoding="utf-8", errors="replace").replace("\0", ""))
