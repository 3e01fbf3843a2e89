"""Measure inferdiff's overheads, each as a ratio with a target. docs/reference/measurements.md has the figures.

    python benchmarks/speed.py [inside] [judging] [workers] [prompts] [many] [help]

Without names, all parts run. The exit code is 1 if a target is missed. Run it on a quiet machine.
"""

from __future__ import annotations

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from unittest import mock

from inferdiff.core.options import DTYPES, Options
from inferdiff.core.results import Result, read_results
from inferdiff.inputs.prompts import PACKAGED, read_prompts
from inferdiff.settings.flags import count
from measuring import Run, measure
from time_shares import CANDIDATE, REFERENCE

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NEW_TOKENS = 48
_COMMAND = (sys.executable, "-m", "inferdiff")


@dataclass(frozen=True)
class Figure:
    what: str
    value: float
    behind: str
    """The measurements that it is made of."""
    least: float | None = None
    most: float | None = None

    @property
    def met(self) -> bool:
        return (self.least is None or self.value >= self.least) and (self.most is None or self.value <= self.most)

    def __str__(self) -> str:
        verdict = "met" if self.met else "MISSED"
        target = "none"
        if self.least:
            target = f"at least {self.least:g}: {verdict}"
        elif self.most:
            target = f"at most {self.most:g}: {verdict}"
        return f"| {self.what} | {self.value:.2f} | {target} | {self.behind} |"


@dataclass(frozen=True)
class Sampled:
    run: Run
    working: float
    """Seconds after start-up, up to the end of the process."""
    seconds: dict[str, float]


def sampled(model: str, out: Path, *flags: object, profiles: bool = False) -> Sampled:
    """Checks a model under time_shares.py. A profile takes memory, so a run whose memory counts has none."""
    file = out.with_suffix(".json")
    profiling = ["--profile"] if profiles else []
    command = [Path(__file__).with_name("time_shares.py"), file, *profiling, "check", model]
    run = measure(sys.executable, *command, "--device", "cpu", "--out", out, *flags)
    ended = time.time()
    stored = json.loads(file.read_text())
    if stored["started"] is None:
        raise SystemExit(f"No check began on {model}:\n{run.output[-2000:]}")
    run = replace(run, seconds=run.seconds - stored["counting"])
    return Sampled(run, ended - stored["counting"] - stored["started"], stored["seconds"])


def results_in(out: Path) -> list[Result]:
    return read_results(out / "results.jsonl")[0]


def inside(given: argparse.Namespace, scratch: Path) -> Iterator[Figure]:
    whole = sampled(given.model, scratch / "out", profiles=True)
    own = {side: whole.seconds[side] for side in (CANDIDATE, REFERENCE)}
    behind = f"{whole.working:.0f} s, after a start-up of {whole.run.seconds - whole.working:.0f} s"
    yield Figure("Share of the time inside the engines", sum(own.values()) / whole.working, behind, least=0.85)
    for side, seconds in own.items():
        yield Figure(f"Of that time, the {side}", seconds / whole.working, f"{seconds:.0f} s")


def judging(given: argparse.Namespace, scratch: Path) -> Iterator[Figure]:
    import transformers

    from inferdiff.checks.evidence import Evidence
    from inferdiff.checks.judge import Judge
    from inferdiff.core.target import Target
    from inferdiff.core.trace import Greedy
    from inferdiff.runner.loader import Loader
    from inferdiff.runner.plan import plan

    transformers.logging.disable_progress_bar()
    options = Options(models=[given.model], device="cpu")
    loader = Loader(options)
    [pairing] = plan(options)
    for dtype in DTYPES:
        subject = loader.load(Target(given.model, pairing.engine, "cpu", dtype), pairing, {}, runs_weights=True)
        engine = subject.engine
        generating = []
        judged = []
        for turn in range(1 + given.repeats):  # each with a prompt of its own, which the reference cannot remember
            prompt = subject.inputs.prompt(16, 20 * turn)
            start = time.perf_counter()
            traces = engine.generate([prompt], Greedy(NEW_TOKENS))
            generating.append(time.perf_counter() - start)
            Judge(subject, Evidence()).equal_up_to_rounding(traces)
            judged.append(time.perf_counter() - start - generating[-1])
        to_judge = statistics.median(judged[1:])  # the first turn warms up
        to_generate = statistics.median(generating[1:])
        behind = f"{to_judge:.2f} s and {to_generate:.2f} s"
        yield Figure(f"Judging over generating, {dtype}", to_judge / to_generate, behind, most=0.5)
    loader.close()


def workers(given: argparse.Namespace, scratch: Path) -> Iterator[Figure]:
    from inferdiff.cli.sweep.running import model_types

    every = model_types([])
    types = every[:: given.every]
    seconds = []
    ran = []
    for number in (1, 2):
        out = scratch / str(number)
        with mock.patch.dict(os.environ, {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}):
            seconds.append(
                measure(*_COMMAND, "sweep", *types, "--device", "cpu", "--workers", number, "--out", out).seconds
            )
        ran.append({(result.model, result.check) for result in results_in(out) if result.verdict != "not-run"})
    if ran[0] != ran[1]:
        raise SystemExit(f"The two sweeps did not run the same checks: {sorted(ran[0] ^ ran[1])}")
    behind = f"{seconds[0]:.0f} s and {seconds[1]:.0f} s for {len(types)} of {len(every)} model types"
    yield Figure("Speed of two workers over one", seconds[0] / seconds[1], behind, least=1.6)


def write_prompts(path: Path, size: int) -> None:
    """Distinct prompts of twelve words, from the packaged ones."""
    words = " ".join(entry.content for entry in read_prompts(PACKAGED) if isinstance(entry.content, str)).split()
    lines = (" ".join(random.Random(number).choices(words, k=12)) for number in range(size))
    path.write_text("\n".join(lines), encoding="utf-8")


def tenfold(model: str, fewer: int, scratch: Path) -> Iterator[Figure]:
    """How time and memory grow with ten times as many prompts."""
    runs = []
    for turn, size in enumerate((fewer, 10 * fewer, fewer)):  # the short run twice, since a machine's speed drifts
        file = scratch / f"{size}.txt"
        out = scratch / str(turn)
        write_prompts(file, size)
        runs.append(sampled(model, out, "--prompts", file, "--dtype", "float32", "--check", "prompts_match"))
        [result] = results_in(out)
        if (result.verdict, result.cases) != ("pass", size):
            raise SystemExit(f"{result.cases} of {size} prompts ran on {model}: {result.reason}")
    before, large, after = runs
    what = f"{10 * fewer:,} prompts over {fewer:,}, {model.rpartition('/')[2]}"
    seconds = (before.working + after.working) / 2
    peak = (before.run.peak + after.run.peak) / 2
    behind = f"{large.working:.0f} s and {seconds:.0f} s after start-up"
    yield Figure(f"Time of {what}", large.working / seconds, behind, most=11)
    files = (scratch / "1" / name for name in ("results.jsonl", "index.html"))
    sizes = ", ".join(f"{file.name} {file.stat().st_size / 1e6:.2f} MB" for file in files)
    behind = f"{large.run.peak:.2f} GB and {peak:.2f} GB; {sizes}"
    yield Figure(f"Memory of {what}", large.run.peak / peak, behind, most=1.2)


def prompts(given: argparse.Namespace, scratch: Path) -> Iterator[Figure]:
    return tenfold(given.model, given.prompts, scratch)


def many(given: argparse.Namespace, scratch: Path) -> Iterator[Figure]:
    return tenfold("tiny:llama", 10 * given.prompts, scratch)


def help_text(given: argparse.Namespace, scratch: Path) -> Iterator[Figure]:
    def seconds(*command: str) -> float:
        times = []
        for _ in range(given.repeats):
            start = time.perf_counter()
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
            times.append(time.perf_counter() - start)
        return statistics.median(times)

    own = seconds(*_COMMAND, "--help")
    bare = seconds(sys.executable, "-c", "pass")
    yield Figure("Seconds of `inferdiff --help`", own, f"{own / bare:.0f} times an empty run of Python", most=0.5)


PARTS: dict[str, Callable[[argparse.Namespace, Path], Iterator[Figure]]] = {
    "help": help_text,
    "judging": judging,  # it also fetches the model, which no later part should wait for
    "inside": inside,
    "prompts": prompts,
    "many": many,
    "workers": workers,
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART")
    parser.add_argument("--model", default=MODEL, help="for inside, judging and prompts")
    parser.add_argument("--every", type=count, default=6, metavar="N", help="sweep each Nth model type; 1 for all")
    parser.add_argument("--prompts", type=count, default=20, metavar="N", help="the smaller run; many has ten times it")
    parser.add_argument("--repeats", type=count, default=5, metavar="N", help="for the medians of judging and help")
    given = parser.parse_args()
    if unknown := sorted(set(given.parts) - PARTS.keys()):
        parser.error(f"there is no part {unknown[0]!r}: choose from {', '.join(PARTS)}")
    print("| Figure | Measured | Target | From |\n|---|---|---|---|")
    missed = False
    for name in given.parts or PARTS:
        with tempfile.TemporaryDirectory() as scratch:
            for figure in PARTS[name](given, Path(scratch)):
                print(figure, flush=True)
                missed |= not figure.met
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
