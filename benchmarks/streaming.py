"""Measure what a streamed reference takes: memory, scratch files, readings of the weights, and time.

    python benchmarks/streaming.py mixture FOLDER [--only FORMAT...] [--layers N] [--width N]
    python benchmarks/streaming.py fitting FOLDER
    python benchmarks/streaming.py layers FOLDER

mixture   A random mixture of 512 experts, of 13 GB in bfloat16, under --memory 1G. Each format is judged healthy and
          with half its RoPE base. The GGUF file is behind llama-server. It gets the default run, and with the fault
          only the check that names a setting. The two checkpoints judge scores that transformers has recorded.
          It needs 35 GB of disk, and 16 GB of memory for that recording.
fitting   SmolLM2 behind llama-server, with the reference in memory and then streamed.
layers    A random dense model behind llama-server, with 2 layers and with 20.

Models and results stay in FOLDER, and are not made again. Linux only: it reads the process's own counters.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import re
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import psutil

import random_models
from launching import Row, append_row, read_rows, serving
from pooled import write_scores
from random_models import Shape
from served_models import Programs

_FORMATS = ("gguf", "bfloat16", "fp8")
_IDLE = Shape(layers=1, width=256, experts=2)
"""A model that takes next to nothing, for the memory of the process itself."""
_RECORDED = 2500
"""The positions of ten sequences."""
_JUDGED = 64
"""The first positions of each, which are judged. Naming a cause takes a hundred passes over each sequence."""


def compare(folder: Path, label: str, reference: Path, candidate: object, *flags: str) -> Row:
    """Runs ``inferdiff compare`` and watches it, unless the folder has a result with this label."""
    out = folder / "runs" / label
    with tempfile.TemporaryDirectory(dir=folder) as scratch, tempfile.TemporaryFile("w+", errors="replace") as output:
        variables = {"INFERDIFF_CACHE": scratch, "TMPDIR": scratch, "INFERDIFF_PASSES_MB": "0"}
        command = [sys.executable, "-m", "inferdiff", "compare", reference, str(candidate), "--out", out, *flags]
        row: Row = {"label": label, "peak": 0, "read": 0, "scratch": 0}
        start = time.monotonic()
        with psutil.Popen([*map(str, command)], env=os.environ | variables, stdout=output, stderr=output) as process:
            while process.poll() is None:
                with contextlib.suppress(psutil.Error, OSError):
                    row["peak"] = max(row["peak"], _peak_of(process))
                    row["read"] = process.io_counters().read_chars
                    row["cpu_seconds"] = sum(process.cpu_times()[:2])
                    row["scratch"] = max(row["scratch"], _size(Path(scratch)) + _size(out))
                time.sleep(0.2)
        output.seek(0)
        out.mkdir(parents=True, exist_ok=True)
        (out / "output.txt").write_text(output.read())
    results = read_rows(out / "results.jsonl")
    suspects = [result["diagnosis"]["suspect"] for result in results if "suspect" in result["diagnosis"]]
    return row | {
        "seconds": time.monotonic() - start,
        "exit_code": process.returncode,
        "passed": sum(result["verdict"] == "pass" for result in results),
        "named": sorted({f"{suspect['name']} {suspect['estimate']:,.0f}" for suspect in suspects}),
        "model": sum(map(_size, _files_of(reference))),
    }


def _peak_of(process: psutil.Process) -> int:
    """The most that has been resident at any moment, as the kernel has noted it."""
    peak = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())
    return 1024 * int(peak[1]) if peak else 0  # it has ended


def _size(path: Path) -> int:
    return sum(file.stat().st_size for file in [path, *path.rglob("*")] if file.is_file())


def _files_of(model: Path) -> list[Path]:
    return [*model.glob("*.safetensors")] if model.is_dir() else [*model.parent.glob("*.gguf")]


def _made(path: Path, make: Callable[[Path], object]) -> Path:
    """``path``, which ``make`` writes unless an earlier run has finished doing so."""
    finished = path.with_name(f"{path.name}.finished")
    if not finished.exists():
        shutil.rmtree(path, ignore_errors=True)
        make(path)
        finished.touch()
    return path


class Benchmark:
    def __init__(self, folder: Path) -> None:
        self.folder = folder.absolute()
        self.folder.mkdir(parents=True, exist_ok=True)

    def measured(self, label: str, measure: Callable[[], Row]) -> Row:
        file = self.folder / "results.jsonl"
        if label not in {row["label"] for row in read_rows(file)}:
            append_row(file, measure())
        return next(row for row in read_rows(file) if row["label"] == label)

    def checkpoint(self, shape: Shape, *, in_fp8: bool = False) -> Path:
        path = self.folder / f"{_name(shape)}-{'fp8' if in_fp8 else 'bfloat16'}"
        return _made(path, lambda folder: random_models.write_checkpoint(folder, shape, in_fp8=in_fp8))

    def gguf(self, shape: Shape) -> Path:
        def write(folder: Path) -> None:
            random_models.write_split_gguf(self.checkpoint(shape), folder, "Q4_K_M")

        return min(_made(self.folder / f"{_name(shape)}-gguf", write).glob("*.gguf"))

    def served(self, label: str, model: Callable[[], Path], flags: Sequence[str], *of_the_server: str) -> Row:
        def measure() -> Row:
            command = [str(Programs().llama_server()), "-m", str(model()), "-t", "1", "-c", "8192", "-np", "4"]
            with serving([*command, *of_the_server], {}) as url:
                return compare(self.folder, label, model(), url, *flags)

        return self.measured(label, measure)

    def recorded(self, label: str, shape: Shape, *, in_fp8: bool, is_wrong: bool) -> Row:
        def write(file: Path) -> None:
            model = self.checkpoint(shape)
            if is_wrong:
                model = random_models.with_half_the_rope_base(model, self.folder / "half-the-base")
            write_scores(str(model), _RECORDED, file)

        def measure() -> Row:
            scores = _made(self.folder / f"{_name(shape)}-{'wrong' if is_wrong else 'right'}.jsonl", write)
            return compare(
                self.folder, label, self.checkpoint(shape, in_fp8=in_fp8), _heads_of(scores), "--memory", "1G"
            )

        return self.measured(label, measure)


def _heads_of(scores: Path) -> Path:
    heads = scores.with_name(f"heads-of-{scores.name}")
    heads.unlink(missing_ok=True)
    for row in read_rows(scores):
        append_row(heads, row | {name: row[name][:_JUDGED] for name in ("token_ids", "logprobs", "top_logprobs")})
    return heads


def _name(shape: Shape) -> str:
    return f"{shape.layers}x{shape.experts}x{shape.width}"


def mixture(benchmark: Benchmark, given: argparse.Namespace) -> Iterator[str]:
    shape = Shape(given.layers, given.width, experts=512)
    idle = _idle(benchmark)
    yield f"An idle run takes {idle['peak'] / 1e9:.2f} GB.\n"
    yield "| Format | Size | Run | Exit code | Passed | Names | Memory above idle | Scratch | Readings | Time |"
    yield "|---|---|---|---|---|---|---|---|---|---|"
    for kind in given.only:
        for state in ("healthy", "half the base"):
            label = f"{_name(shape)} {kind} {state}"
            is_wrong = state != "healthy"
            if kind == "gguf":
                fault = ["--rope-freq-base", str(random_models.ROPE_BASE / 2)] if is_wrong else []
                flags = ["--memory", "1G", *(["--check", "pooled"] if is_wrong else [])]
                row = benchmark.served(label, lambda: benchmark.gguf(shape), flags, *fault)
            else:
                row = benchmark.recorded(label, shape, in_fp8=kind == "fp8", is_wrong=is_wrong)
            yield (
                f"| {kind} | {row['model'] / 1e9:.1f} GB | {state} | {row['exit_code']} | {row['passed']} | "
                f"{', '.join(row['named'])} | {(row['peak'] - idle['peak']) / 1e9:.2f} GB | "
                f"{row['scratch'] / row['model']:.2%} | {_readings(row, benchmark):.1f} | {row['seconds']:.0f} s |"
            )


def _idle(benchmark: Benchmark) -> Row:
    """One short check, whose reference streams a model of 3 MB and its vocabulary."""
    return benchmark.served("idle", lambda: benchmark.gguf(_IDLE), ["--memory", "20M", "--check", "prompts_match"])


def _readings(row: Row, benchmark: Benchmark) -> float:
    """How often the weights were read. A run whose cap is refused reads only Python's modules, and headers."""
    refused = benchmark.served("refused", lambda: benchmark.gguf(_IDLE), ["--memory", "1K"])
    return float(row["read"] - refused["read"]) / float(row["model"])


def fitting(benchmark: Benchmark, given: argparse.Namespace) -> Iterator[str]:
    def model() -> Path:
        return Programs().model("smol-Q8_0")

    in_memory = benchmark.served("SmolLM2 in memory", model, [])
    streamed = benchmark.served("SmolLM2 streamed", model, ["--memory", "640M"])
    for row in (in_memory, streamed):
        yield _line(row)
    yield f"Streaming takes {streamed['cpu_seconds'] / in_memory['cpu_seconds']:.2f} times the CPU time."
    yield f"It reads the weights {_readings(streamed, benchmark):.1f} times."


def layers(benchmark: Benchmark, given: argparse.Namespace) -> Iterator[str]:
    def run(count: int) -> Row:
        return benchmark.served(f"{count} layers", lambda: benchmark.gguf(Shape(count, 512)), ["--memory", "250M"])

    few = run(2)
    many = run(20)
    yield from map(_line, (few, many))
    yield (
        f"Ten times the layers take {many['cpu_seconds'] / few['cpu_seconds']:.1f} times the CPU time, "
        f"and {many['peak'] / few['peak']:.2f} times the memory."
    )


def _line(row: Row) -> str:
    return (
        f"{row['label']}: exit code {row['exit_code']}, {row['passed']} passed, {row['seconds']:.0f} s, "
        f"{row['cpu_seconds']:.0f} s of CPU, {row['peak'] / 1e9:.2f} GB"
    )


def main() -> None:
    parts = {part.__name__: part for part in (mixture, fitting, layers)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=parts)
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    parser.add_argument("--only", nargs="+", choices=_FORMATS, default=_FORMATS, metavar="FORMAT")
    parser.add_argument("--layers", type=int, default=4, metavar="N", help="of the mixture (default: 4)")
    parser.add_argument("--width", type=int, default=2048, metavar="N", help="of each expert (default: 2048)")
    given = parser.parse_args()
    for line in parts[given.part](Benchmark(given.folder), given):
        print(line, flush=True)


if __name__ == "__main__":
    main()
