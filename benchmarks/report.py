"""Measure the report of many results: the time to build it, its size, and the time until it can be used.

    python benchmarks/report.py [--results N] [--runs N] [--keep DIR]

The results are made from the stored ones of a real run, under many model names and in three dtypes, each with text and
figures of its own. About one in fifty is a finding with a full diagnosis, and a third of those are known issues.
Building is the whole `inferdiff report` command; it is set against parsing the same lines with `json.loads`.
Usable means that Chromium has loaded the page, applied a filter and drawn the result.
"""

from __future__ import annotations

import argparse
import itertools
import json
import random
import resource
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from from_tests import import_from_tests
from inferdiff.core.results import FILE_NAME, Result, read_results
from measuring import measure

ROOT = Path(__file__).resolve().parents[1]
WORDS = (ROOT / "docs/judging.md").read_text().split()
DRAWN = "new Promise((done) => requestAnimationFrame(() => setTimeout(done)))"


def results(count: int, day: int) -> Iterator[Result]:
    """The results of one day's run, made up from the stored ones."""
    stored, _ = read_results(ROOT / "tests/stored/format-1")
    draw = random.Random(day)
    run = stored[0].run | {"id": f"day-{day}", "started": f"2026-01-{day + 1:02}T03:00:00+00:00", "planned": count}
    targets = ((model, dtype) for model in itertools.count() for dtype in ("float32", "float16", "bfloat16"))
    planned = ((model, dtype, real) for model, dtype in targets for real in stored)
    for model, dtype, real in itertools.islice(planned, count):
        texts = [output | {"text": text(draw, 16), "prompt": draw.choice(WORDS) * 6} for output in real.generations]
        result = replace(real, model=f"lab/model-{model}", dtype=dtype, generations=texts, run=run)
        # The findings of every fifth model change from day to day, and the others' stay.
        seed = f"{model} {real.check} {day if model % 5 == 0 else 0}"
        if real.is_finding and random.Random(seed).random() < 0.045:
            yield diagnosed(result, model, draw)
        elif real.verdict == "not-run":
            yield result
        else:
            positions = draw.randrange(20, 400)
            error = 10 ** draw.uniform(-6, -1)
            reason = f"{positions} positions in 6 cases agree. An error of {error:.2g} in the logits would have shown."
            multiples: dict[str, float | None] = {kind: round(draw.uniform(0.5, 3), 3) for kind in real.multiples}
            passed = replace(result, verdict="pass", reason=reason, multiples=multiples, sensitivity=error)
            yield replace(passed, kind=None, hint=None, input=None, details={}, repro=None, positions=positions)


def text(draw: random.Random, words: int) -> str:
    return " ".join(draw.choices(WORDS, k=words))


def diagnosed(finding: Result, model: int, draw: random.Random) -> Result:
    def side() -> list[dict[str, Any]]:
        tops = ([[f" {text(draw, 1)}", -rank - draw.random()] for rank in range(5)] for _ in range(10))
        return [{"text": top[0][0], "top": top} for top in tops]

    def curve(length: int, wrong: int) -> list[float]:
        return [draw.uniform(0.5, 2) * (1 if at < wrong else 3e4) for at in range(length)]

    modules = [f"model.layers.{layer}.{part}" for layer in range(24) for part in ("self_attn", "mlp")]
    first = draw.randrange(len(modules))
    diagnosis = {"needs": "Needs the cache; any dtype.", "position": 3, "module": modules[first], "limit": 40}
    diagnosis |= {"by_position": curve(10, 3), "output": side(), "expected": side()}
    diagnosis["by_layer"] = [
        {"module": module, "multiple": multiple} for module, multiple in zip(modules, curve(48, first), strict=True)
    ]
    known = {"id": f"issue-{model % 30}", "status": "fault", "cause": text(random.Random(model % 30), 20)}
    if model % 3:
        return replace(finding, diagnosis=diagnosis)
    return replace(finding, diagnosis=diagnosis, known=known, accepted=model % 2 == 0)


def seconds_in_browser(page: Path) -> tuple[float, float, float]:
    """The seconds until a filter has been applied, their CPU time in the page's process, and those to open a cell."""
    with import_from_tests("browsing").chromium() as browser:
        tab = browser.new_page(offline=True)
        devtools = tab.context.new_cdp_session(tab)
        devtools.send("Performance.enable")
        start = time.perf_counter()
        tab.goto(page.as_uri())
        tab.select_option("[name=verdict]", "pass")
        tab.evaluate(DRAWN)
        usable = time.perf_counter()
        metrics = {metric["name"]: metric["value"] for metric in devtools.send("Performance.getMetrics")["metrics"]}
        tab.evaluate("document.querySelector('#matrix td.pass').click()")
        tab.wait_for_selector("dialog[open]")
        return usable - start, metrics["ProcessTime"], time.perf_counter() - usable


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--results", type=int, default=50_000, help="in all runs together")
    parser.add_argument("--runs", type=int, default=1, choices=range(1, 32), metavar="N")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="write the results and the report here")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(given.keep or scratch).resolve()
        files = [out / f"day-{day}" / FILE_NAME for day in range(given.runs)]
        findings = 0
        for day, file in enumerate(files):
            file.parent.mkdir(parents=True, exist_ok=True)
            with file.open("w") as lines:
                for result in results(given.results // given.runs, day):
                    lines.write(json.dumps({"format": 1, **vars(result)}) + "\n")
                    findings += result.is_finding
        start = time.perf_counter()
        for file in files:
            for line in file.read_text().splitlines():
                json.loads(line)
        parsing = time.perf_counter() - start
        built = measure(sys.executable, "-m", "inferdiff", "report", *files, "--out", out)
        cpu = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        usable, drawing, opening = seconds_in_browser(out / "index.html")
        stored = sum(file.stat().st_size for file in files) / 1e6
        size = (out / "index.html").stat().st_size / 1e6
        print(f"Results: {given.results:,}, {findings:,} of them findings, {stored:.0f} MB")
        print(f"Building: {built.seconds:.1f} s ({cpu:.1f} s of CPU, {built.peak:.2f} GB), ", end="")
        print(f"{built.seconds / parsing:.1f} times the {parsing:.1f} s of parsing")
        print(f"Page: {size:.1f} MB, usable after {usable:.1f} s ({drawing:.1f} s of CPU); ", end="")
        print(f"the first cell opens in {opening:.1f} s")


if __name__ == "__main__":
    main()
