"""Count false alarms on healthy servers, under `--against engine` and `--against itself`.

    python benchmarks/healthy_servers.py [--against engine itself] [--suite SUITE...] [--only TEXT...]
                                         [--results N] [--minutes M] [--shard K/N] [--out FILE] [--keep FOLDER]
    python benchmarks/healthy_servers.py --out FILE --report      # only sums up what FILE has

Run N takes the Nth of the set-ups below in turn, with harmless flags and a seed that are drawn from N. Each run adds a
line to --out, and runs that the file has are not repeated. Only results with a verdict count.
"""

from __future__ import annotations

import argparse
import contextlib
import itertools
import random
import shlex
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil
import urllib3

import launching
import served_models
from from_tests import import_from_tests
from inferdiff.engines.server.process import LOOPBACK
from launching import Row

_SUITES = {"engine": ["launch"], "itself": ["serving", "sense"]}
_FAMILIES = {"engine": "speaker", "itself": "smol"}
"""Plain sense asks for a model that can copy a passage, which the speaker cannot."""
_LLAMA_SERVER_FLAGS = (
    ("-fa on", "-fa off", "-fa auto"),
    ("-np 1", "-np 2", "-np 4", "-np 3 -kvu"),
    ("-b 512", "-b 1024", "-b 4096"),
    ("-ub 64", "-ub 200", "-ub 256", "-ub 1024"),
    ("--no-repack",),
    ("--load-mode none", "--load-mode mmap"),
    ("-ngl 0", "-ngl 99"),
    ("-nkvo",),
    ("--no-op-offload",),
    ("-ctk f32 -ctv f32", "-ctk f16"),
    ("--no-cache-prompt", "--cache-ram 0", "--cache-ram 256"),
    ("--no-cont-batching",),
    ("--spec-type ngram-simple",),
    ("--context-shift -c 3072",),
    ("--temp 0.6", "--temp 1.0"),
    ("--top-k 20", "--top-p 0.9", "--min-p 0.1"),
    ("--jinja",),
    ("--metrics",),
    ("--no-warmup",),
    ("--no-webui",),
    ("--alias chat",),
    ("--threads-http 4", "--timeout 900"),
)
_VLLM_FLAGS = (
    ("--no-enable-prefix-caching", "--enable-prefix-caching"),
    ("--max-num-batched-tokens 200", "--max-num-batched-tokens 512", "--max-num-batched-tokens 4096"),
    ("--max-num-seqs 4", "--max-num-seqs 32"),
    ("--block-size 32", "--block-size 64"),
    ("--generation-config vllm",),
    ("--served-model-name chat",),
    ("--enable-prompt-tokens-details",),
    ("--disable-log-stats",),
    ("--safetensors-load-strategy eager",),
    ("--disable-uvicorn-access-log",),
)


@dataclass(frozen=True)
class SetUp:
    variant: str
    """What follows the family in the name of a GGUF file, or the dtype in vLLM."""
    is_vllm: bool = False
    has_traffic: bool = False
    cache: str | None = None
    """A lossy type for llama-server's KV cache, which is no fault either."""

    def __str__(self) -> str:
        server = "vllm" if self.is_vllm else "llama-server"
        cache = f" with a {self.cache} cache" if self.cache else ""
        return f"{server} {self.variant}{cache}" + (" with other traffic" if self.has_traffic else "")

    def command(self, programs: served_models.Programs, family: str, draw: random.Random) -> list[str]:
        catalogue = import_from_tests("faults.with_flags")
        seed = ["--seed", str(draw.randrange(10**6))]
        if self.is_vllm:
            flags = ["--dtype", self.variant, "--max-model-len", "4096", *seed, *_draw_flags(_VLLM_FLAGS, draw)]
            return list(catalogue.VLLM.command(programs.vllm(), programs.model(family), [], flags))
        choices = [values for values in _LLAMA_SERVER_FLAGS if not self.cache or values[0][:4] not in ("-fa ", "-ctk")]
        flags = ["-t", "1", "-c", draw.choice(["8192", "16384"]), *seed, *_draw_flags(choices, draw)]
        if self.cache:
            flags += ["-fa", "on", "-ctk", self.cache, "-ctv", self.cache]
        model = programs.model(f"{family}-{self.variant}")
        return list(catalogue.LLAMA_SERVER.command(programs.llama_server(), model, [], flags))


_IN_LLAMA_SERVER = (
    *map(SetUp, ("Q8_0", "Q4_K_M", "F16", "BF16", "moe-Q8_0", "moe-Q4_K_M")),
    SetUp("Q8_0", has_traffic=True),
    SetUp("F16", has_traffic=True),
    SetUp("Q4_K_M", cache="q8_0"),
    SetUp("Q8_0", cache="q4_0"),
)
SET_UPS = (
    *_IN_LLAMA_SERVER * 3,
    SetUp("bfloat16", is_vllm=True),
    *_IN_LLAMA_SERVER * 3,
    SetUp("float16", is_vllm=True, has_traffic=True),
)
"""vLLM has few turns, because it takes a hundred times as long to start."""


def _draw_flags(choices: Sequence[Sequence[str]], draw: random.Random) -> list[str]:
    return [word for values in draw.sample(choices, draw.randint(3, 8)) for word in draw.choice(values).split()]


class Traffic:
    """Another user, who sends requests to whichever server a run of inferdiff has started."""

    def __init__(self, draw: random.Random) -> None:
        self.answered = 0
        self._draw = draw

    def __call__(self, inferdiff: psutil.Process) -> None:
        time.sleep(self._draw.uniform(0.1, 1.5))
        prompt = [self._draw.randrange(300, 1000) for _ in range(self._draw.randint(4, 80))]
        body = {"prompt": prompt, "max_tokens": self._draw.randint(4, 32), "temperature": 0.8}
        with contextlib.suppress(psutil.Error, urllib3.exceptions.HTTPError):  # the server stops between two starts
            if port := _port_of_server(inferdiff):
                url = f"http://{LOOPBACK}:{port}/v1/completions"
                self.answered += urllib3.request("POST", url, json=body, retries=False, timeout=60).status == 200


def _port_of_server(inferdiff: psutil.Process) -> int | None:
    """The port that a descendant listens on and has in its command. vLLM's other ports do not speak HTTP."""
    for process in inferdiff.children(recursive=True):
        words = {word.removeprefix("--port=") for word in process.cmdline()}
        for connection in process.net_connections("tcp4"):
            if connection.status == psutil.CONN_LISTEN and connection.laddr and str(connection.laddr[1]) in words:
                return int(connection.laddr[1])
    return None


def run(number: int, against: str, given: argparse.Namespace) -> Row:
    set_up = SET_UPS[number % len(SET_UPS)]
    draw = random.Random(number)
    family = given.model or _FAMILIES[against]
    command = set_up.command(served_models.Programs(given.llama_server), family, draw)
    suites = [word for suite in given.suite or _SUITES[against] for word in ("--suite", suite)]
    traffic = Traffic(draw)
    keep = given.keep / f"{against}-{number}" if given.keep else None
    arguments = ["--against", against, *suites, "--seed", str(number), "--", *command]
    checked = launching.check(arguments, {}, keep, traffic if set_up.has_traffic else None)
    return {
        "number": number,
        "against": against,
        "set_up": str(set_up),
        "family": family,
        "command": shlex.join(command),
        "other_requests": traffic.answered,
        **checked.as_row(),
    }


def with_a_verdict(row: Row) -> list[Row]:
    return [result for result in row["results"] if result["verdict"] != "not-run"]


def false_alarms(results: Sequence[Row]) -> list[Row]:
    return [result for result in results if result["verdict"] in ("diverged", "crashed")]


def report(rows: list[Row]) -> None:
    groups: dict[tuple[str, str], list[Row]] = defaultdict(list)
    for row in rows:
        for result in with_a_verdict(row):
            for part in ("all", f"suite {result['suite']}", f"{row['set_up']}, {row['family']}"):
                groups[row["against"], part].append(result | {"number": row["number"]})
    print("| Against | Part | Runs | Results with a verdict | False alarms | Largest multiples |\n" + "|---" * 6 + "|")
    for (against, part), results in sorted(groups.items()):
        runs = len({result["number"] for result in results})
        print(f"| {against} | {part} | {runs} | {len(results)} | {len(false_alarms(results))} | {_largest(results)} |")
    for row in rows:
        for alarm in false_alarms(row["results"]):
            print(f"\nFalse alarm in run {row['number']}: {row['command']}\n{alarm['check']}: {alarm['reason']}")
        if row["error"]:
            print(f"\nRun {row['number']} ended with {row['exit_code']}: {row['command']}\n{row['error']}")
        if "traffic" in row["set_up"] and not row["other_requests"]:
            print(f"\nRun {row['number']} had no other traffic: no request of it was answered.")


def _largest(results: Sequence[Row]) -> str:
    largest: dict[str, float] = defaultdict(float)
    for result in results:
        for kind, multiple in result["multiples"].items():
            largest[kind] = max(largest[kind], float("inf") if multiple is None else multiple)
    return ", ".join(f"{kind} {multiple:.2f}" for kind, multiple in sorted(largest.items()))


def run_until_enough(given: argparse.Namespace) -> None:
    deadline = time.monotonic() + 60 * given.minutes
    first, shards = given.shard
    failures = 0
    for number in itertools.count(first - 1, shards):
        if not any(text in str(SET_UPS[number % len(SET_UPS)]) for text in given.only):
            continue
        rows = launching.read_rows(given.out)
        counts = Counter(row["against"] for row in rows for _ in with_a_verdict(row))
        wanted = [against for against in given.against if counts[against] < given.results]
        if not wanted or time.monotonic() > deadline or failures >= 3:
            return
        done = {row["against"] for row in rows if row["number"] == number}
        for against in sorted(set(wanted) - done):
            row = run(number, against, given)
            launching.append_row(given.out, row)
            failures = 0 if with_a_verdict(row) else failures + 1
            print(
                f"{number} {row['set_up']}, against {against}: exit {row['exit_code']}, {row['seconds']} s", flush=True
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--against", nargs="+", choices=list(_SUITES), default=list(_SUITES))
    parser.add_argument("--suite", nargs="+", help="default: launch, and serving and sense against itself")
    parser.add_argument("--model", choices=["smol", "speaker"], help="default: speaker, and smol against itself")
    parser.add_argument("--only", nargs="+", default=[""], metavar="TEXT", help="set-ups such as moe, vllm or traffic")
    parser.add_argument("--results", type=int, default=1000, help="stops at so many under each reference")
    parser.add_argument("--minutes", type=float, default=float("inf"), help="starts no run after so long")
    parser.add_argument("--out", type=Path, default=Path("reports/healthy_servers.jsonl"), metavar="FILE")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="keeps each run's output folder and text there")
    parser.add_argument("--report", action="store_true", help="runs nothing")
    launching.add_shard_flag(parser)
    served_models.add_program_flag(parser)
    given = parser.parse_args()
    first, shards = given.shard
    turns = [str(SET_UPS[(first - 1 + turn * shards) % len(SET_UPS)]) for turn in range(len(SET_UPS))]
    if not any(text in turn for text in given.only for turn in turns):
        parser.error(f"no set-up of this shard has {' or '.join(given.only)} in its name")
    if not given.report:
        run_until_enough(given)
    rows = launching.read_rows(given.out)
    report(rows)
    raise SystemExit(1 if any(row["exit_code"] != 0 for row in rows) else 0)


if __name__ == "__main__":
    main()
