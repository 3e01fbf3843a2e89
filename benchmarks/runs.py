"""Measure the time and peak memory of the quick profile, against its budgets.

    python benchmarks/runs.py [MODEL]... [--repeats N]

Machines differ, so each time is also given as a ratio: to a bare process that imports torch and transformers, loads the
same model and generates 48 tokens, timed in the same run.
"""

from __future__ import annotations

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

MODELS = ["tiny:llama", "tiny:t5", "tiny:mixtral", "HuggingFaceTB/SmolLM2-135M-Instruct"]
# The budgets are seconds and GB, on two cores.
TINY_BUDGET = (30, 1.5)
REAL_BUDGET = (300, 4.0)

FETCH = """
import pathlib, sys
from inferdiff.models.files import resolve
files = resolve(sys.argv[1], pathlib.Path(sys.argv[2]))
files.fetch_weights()
print(files.folder)
"""
BARE = """
import sys, torch, transformers as t
seq2seq = t.AutoConfig.from_pretrained(sys.argv[1]).is_encoder_decoder
model = (t.AutoModelForSeq2SeqLM if seq2seq else t.AutoModelForCausalLM).from_pretrained(sys.argv[1], dtype="float32")
model.generate(torch.arange(8, 24)[None], min_new_tokens=48, max_new_tokens=48, do_sample=False)
"""


def measure(*arguments: str) -> tuple[float, float]:
    """Seconds and peak GB of one Python process."""
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, *arguments], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if os.waitstatus_to_exitcode(status) not in (0, 1):
        raise SystemExit(f"This failed: python {' '.join(arguments)}")
    return time.perf_counter() - start, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--repeats", type=int, default=3, help="reports the median time and the highest peak")
    given = parser.parse_args()
    print("| Model | Seconds | Of budget | Times a bare run | Peak GB | Of budget |\n|---|---|---|---|---|---|")
    for model in given.models:
        with tempfile.TemporaryDirectory() as scratch:
            fetched = subprocess.run([sys.executable, "-c", FETCH, model, scratch], capture_output=True, text=True)
            if fetched.returncode:
                raise SystemExit(fetched.stderr.splitlines()[-1])
            check = ("-m", "inferdiff", "check", model, "--device", "cpu", "--out", str(Path(scratch, "out")))
            times = []
            ratios = []
            peaks = []
            for _repeat in range(given.repeats):
                seconds, peak = measure(*check)
                bare_seconds, _ = measure("-c", BARE, fetched.stdout.strip())
                times.append(seconds)
                ratios.append(seconds / bare_seconds)
                peaks.append(peak)
        seconds = statistics.median(times)
        ratio = statistics.median(ratios)
        peak = max(peaks)
        most_seconds, most_memory = TINY_BUDGET if model.startswith("tiny:") else REAL_BUDGET
        cells = (
            f"{seconds:.0f}",
            f"{seconds / most_seconds:.0%}",
            f"{ratio:.1f}",
            f"{peak:.2f}",
            f"{peak / most_memory:.0%}",
        )
        print(f"| {model} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
