"""Compare inferdiff's KL and perplexity with llama-perplexity's on the same files and text, and time and memory too.

    python benchmarks/loss.py [MODEL] [--scheme q4_0] [--windows 8 80]

llama-perplexity is b6191, from conda-forge. It runs twice: on the float32 file, to write its logits to
disk, and on the quantized file. inferdiff runs once. Both times include the start-up.
"""

from __future__ import annotations

import argparse
import json
import re
import sys
import tempfile
from pathlib import Path

import psutil

from from_tests import import_from_tests
from inferdiff.engines.llamacpp.plugin import LlamaCpp
from inferdiff.engines.registry import maker_of
from inferdiff.inputs.corpus import WINDOW
from inferdiff.models.files import resolve
from inferdiff.models.gguf.export import to_gguf
from inferdiff.models.gguf.file import GgufFile
from inferdiff.models.schemes import parse_scheme
from measuring import measure, write_corpus

COLUMNS = (
    "Windows",
    "Tool",
    "Mean KL",
    "Perplexity",
    "Ratio to the original's",
    "Seconds",
    "Peak GB",
    "Logits on disk, GB",
)


def by_llama_perplexity(whole: Path, small: Path, text: Path, windows: int) -> tuple[list[str], float]:
    """The cells of its row, and its seconds."""
    tool = import_from_tests("converted").oldest_llama_cpp().with_name("llama-perplexity")
    logits = text.with_name("logits")
    common = ["-f", text, "-c", WINDOW, "-b", WINDOW, "--chunks", windows, "-t", psutil.cpu_count(), "--no-escape"]
    first = measure(tool, "-m", whole, *common, "--kl-divergence-base", logits)
    second = measure(tool, "-m", small, *common, "--kl-divergence-base", logits, "--kl-divergence")
    cells = []
    for name in (r"Mean +KLD", r"Mean PPL\(Q\)", r"Mean PPL\(Q\)/PPL\(base\)"):
        figure = re.search(rf"{name} *: *(\S+) ± *(\S+)", second.output)
        if not figure:
            raise SystemExit(f"llama-perplexity failed:\n{second.output[-2000:]}")
        cells.append(f"{float(figure[1]):.4f} ± {float(figure[2]):.4f}")
    seconds = first.seconds + second.seconds
    peak = max(first.peak, second.peak)
    return [*cells, f"{seconds:.0f}", f"{peak:.2f}", f"{logits.stat().st_size / 1e9:.2f}"], seconds


def by_inferdiff(original: Path, small: Path, text: Path, windows: int, their_seconds: float) -> list[str]:
    """The cells of its row. ``their_seconds`` are those of llama-perplexity."""
    out = text.with_name("out")
    chosen = ["--check", "loss_on_text", "--text", text, "--windows", windows, "--device", "cpu", "--out", out]
    run = measure(sys.executable, "-m", "inferdiff", "compare", original, small, *chosen)
    loss = json.loads((out / "results.jsonl").read_text())["details"]["loss"]
    figures = loss["figures"]["kl"]["value"], loss["perplexities"][1], loss["figures"]["perplexity"]["value"]
    seconds = f"{run.seconds:.0f} ({run.seconds / their_seconds:.2f} times)"
    return [*(f"{figure:.4f}" for figure in figures), seconds, f"{run.peak:.2f}", "none"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--scheme", choices=LlamaCpp.quantizes, default="q4_0")
    parser.add_argument("--windows", type=int, nargs="+", default=[8, 80])
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        files = resolve(given.model, Path(scratch))
        text = Path(scratch, "text.txt")
        files.fetch_weights()
        scheme = parse_scheme(given.scheme)
        small = maker_of(scheme).quantize(files, scheme, "cpu", None)
        assert isinstance(small, GgufFile)
        print(f"| {' | '.join(COLUMNS)} |\n{'|---' * len(COLUMNS)}|")
        for windows in given.windows:
            write_corpus(text, windows * WINDOW * 8 / 1e6)  # a token has fewer than 8 characters
            cells, seconds = by_llama_perplexity(to_gguf(files, "float32"), small.path, text, windows)
            print(f"| {windows} | llama-perplexity | {' | '.join(cells)} |", flush=True)
            cells = by_inferdiff(files.folder, small.path, text, windows, seconds)
            print(f"| {windows} | inferdiff | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
