"""Whether --minutes 1 finds a halved RoPE base in a real llama-server, and how closely it keeps to its time.

    python benchmarks/short_runs.py [--seeds N...] [--slowdowns N...]

The model is SmolLM2-135M-Instruct as Q8_0. For a slowdown, a proxy holds each reply until it has taken that many times
as long. The exit code is 1 if a verdict is wrong, or if a run takes more than 1.25 times its budget.
"""

from __future__ import annotations

import argparse
import contextlib
import itertools
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from from_tests import import_from_tests
from inferdiff.core.results import read_results
from inferdiff.core.suspects import ROPE_BASE
from inferdiff.runner import machine

converted = import_from_tests("converted")
serving = import_from_tests("serving")

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MINUTES = 1
MOST = 1.25
"""The longest that a run may take, as a multiple of its budget."""
SERVERS = {"healthy": [], "halved base": ["--rope-freq-base", 50_000]}


def quantized(folder: Path) -> Path:
    original = converted.from_hub(MODEL, folder / "original", weights=True)
    whole = converted.gguf_of(original, folder / "whole.gguf")
    file = folder / "model.gguf"
    quantizer = converted.worker("llamacpp").with_name("llama-quantize")
    subprocess.run([quantizer, whole, file, "Q8_0"], check=True, capture_output=True)
    return file


@contextlib.contextmanager
def server(file: Path, flags: list[Any], slowdown: float) -> Iterator[str]:
    """Starts llama-server, behind a proxy if it is to be slower. Yields its URL."""

    def slowly(exchange: Any) -> Any:
        start = time.monotonic()
        reply = exchange.forward()
        time.sleep((slowdown - 1) * (time.monotonic() - start))
        return reply

    with serving.chat_server(file, "-t", machine.cores(), *flags) as running:
        if slowdown == 1:
            yield running.url
        else:
            with serving.proxy(running.url, slowly) as url:
                yield url


def measure(file: Path, url: str, seed: int, *, is_healthy: bool) -> tuple[str, bool]:
    """A line on one run, which starts with an empty cache, and whether the run met its targets."""
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "out")
        variables = os.environ | {"INFERDIFF_CACHE": str(Path(folder, "cache"))}
        flags = [f"--minutes={MINUTES}", f"--seed={seed}", "--device=cpu", f"--out={out}"]
        command = [sys.executable, "-m", "inferdiff", "compare", str(file), url, *flags]
        start = time.monotonic()
        exit_code = subprocess.run(command, env=variables, capture_output=True, check=False).returncode
        ratio = (time.monotonic() - start) / (60 * MINUTES)
        results, _ = read_results(out)
    suspects = [result.diagnosis["suspect"] for result in results if result.diagnosis.get("suspect")]
    names_the_fault = exit_code == 1 and [suspect["name"] for suspect in suspects] == [ROPE_BASE]
    is_right = exit_code == 0 if is_healthy else names_the_fault
    verdicts = sum(result.has_a_verdict for result in results)
    named = "".join(f", {suspect['name']} {suspect['estimate']:,.0f}" for suspect in suspects)
    return f"exit {exit_code}, {ratio:.2f} of the budget, {verdicts} verdicts{named}", is_right and ratio <= MOST


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", type=int, nargs="+", default=range(1, 6))
    parser.add_argument("--slowdowns", type=float, nargs="+", default=[1, 10])
    given = parser.parse_args()
    missed = 0
    with tempfile.TemporaryDirectory() as folder:
        file = quantized(Path(folder))
        for slowdown, (name, flags), seed in itertools.product(given.slowdowns, SERVERS.items(), given.seeds):
            with server(file, flags, slowdown) as url:
                line, is_met = measure(file, url, seed, is_healthy=not flags)
            print(f"{name}, slowdown {slowdown:g}, seed {seed}: {line}{'' if is_met else '  MISSED'}", flush=True)
            missed += not is_met
    return int(missed > 0)


if __name__ == "__main__":
    raise SystemExit(main())
