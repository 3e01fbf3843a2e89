"""Check real servers by their URL alone: healthy ones must exit 0, and broken ones 1 with the right finding.

    python benchmarks/plain_sense.py [--only TEXT...] [--suite SUITE...] [--seed N] [--out FILE] [--keep FOLDER]

A healthy server gets the default run, with the packaged known issues accepted: those are real faults. --suite narrows
it. distilgpt2, as the weakest language model, and the broken servers get only the suite that they are there for.
Each run adds a line to --out. healthy_servers.py counts false alarms over many runs.
"""

from __future__ import annotations

import argparse
import contextlib
import itertools
import random
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np

import launching
import served_models
from from_tests import import_from_tests
from served_models import Programs

Serving = Callable[[Programs, Path], contextlib.AbstractContextManager[str]]
"""Takes the programs and a scratch folder, and yields the URL of a server."""
_MODEL = "smol-Q8_0"
_KEPT_CONTEXT = 1024
_SENSE = ("--suite", "sense")
_SOAK = ("--suite", "soak", "--minutes", "20")
"""A soak ends sooner, once it has described its fault."""


@dataclass(frozen=True)
class Scenario:
    name: str
    serving: Serving
    says: str | None = None
    """A pattern that the reason of its finding must have. A healthy server has none."""
    arguments: Sequence[str] = ()


def llama_server(programs: Programs, model: Path) -> contextlib.AbstractContextManager[str]:
    flags = ["-t", "1", "-c", "16384", "-np", "4"]
    return launching.serving([str(programs.llama_server()), "-m", str(model), *flags], {})


def of_model(name: str) -> Serving:
    return lambda programs, scratch: llama_server(programs, programs.model(name))


def vllm(programs: Programs, scratch: Path) -> contextlib.AbstractContextManager[str]:
    flags = ["--dtype", "float32", "--max-model-len", "4096", "--enable-prompt-tokens-details"]
    command = import_from_tests("faults.with_flags").VLLM.command(programs.vllm(), programs.model("smol"), [], flags)
    return launching.serving(command, {})


@contextlib.contextmanager
def ollama(programs: Programs, scratch: Path) -> Iterator[str]:
    file = Path(shutil.copy(programs.model(_MODEL), scratch))
    with import_from_tests("serving").ollama_server(file, "PARAMETER num_ctx 1024\n") as url:
        yield url


def with_spoiled_weights(programs: Programs, scratch: Path) -> contextlib.AbstractContextManager[str]:
    """The rows of one matrix are out of order in every fourth block, as after a wrong conversion."""
    file = Path(shutil.copyfile(programs.model(_MODEL), scratch / "spoiled.gguf"))
    for tensor in gguf.GGUFReader(file, "r+").tensors:
        block = re.fullmatch(r"blk\.(\d+)\.ffn_down\.weight", tensor.name)
        if block and int(block[1]) % 4 == 2:
            tensor.data[:] = np.random.default_rng(0).permutation(tensor.data)
    return llama_server(programs, file)


def with_prompts_changed(change: Callable[[list[int], int], list[int]]) -> Serving:
    """A proxy changes what the server reads. ``change`` takes a prompt of token ids and the number of its request."""

    @contextlib.contextmanager
    def serving(programs: Programs, scratch: Path) -> Iterator[str]:
        numbers = itertools.count(1)

        def tamper(exchange: Any) -> Any:
            prompt = exchange.body.get("prompt")
            return exchange.forward(prompt=change(prompt, next(numbers))) if isinstance(prompt, list) else None

        proxy = import_from_tests("serving").proxy
        with llama_server(programs, programs.model(_MODEL)) as url, proxy(url, tamper) as tampered:
            yield tampered

    return serving


def without_its_start(prompt: list[int], number: int) -> list[int]:
    """The count of tokens stays right, so that only the output shows it."""
    return prompt if len(prompt) <= _KEPT_CONTEXT else prompt[200:400] + prompt[200:]


def corrupted_if(is_hit: Callable[[int], bool]) -> Callable[[list[int], int], list[int]]:
    """A hit request reads other tokens in the second half of its prompt, as from another request's cache."""

    def change(prompt: list[int], number: int) -> list[int]:
        if not is_hit(number):
            return prompt
        kept = len(prompt) // 2
        return prompt[:kept] + random.Random(number).choices(range(300, 5000), k=len(prompt) - kept)

    return change


SCENARIOS = (
    Scenario("healthy llama-server", of_model(_MODEL)),
    Scenario("healthy vLLM", vllm),
    Scenario("healthy Ollama", ollama),
    Scenario("healthy distilgpt2", of_model("distilgpt2-F32"), arguments=_SENSE),
    Scenario("spoiled weights", with_spoiled_weights, "Any language model reaches", _SENSE),
    Scenario("lost context", with_prompts_changed(without_its_start), r"lost from about 1,0\d\d tokens", _SENSE),
    Scenario(
        "soak, corrupt after 500 requests",
        with_prompts_changed(corrupted_if(lambda number: number > 500)),
        r"began to drift after (49|50|51)\d requests",
        _SOAK,
    ),
    Scenario(
        "soak, one request in fifty",
        with_prompts_changed(corrupted_if(lambda number: number % 50 == 0)),
        "about one in",
        _SOAK,
    ),
)


def run(scenario: Scenario, given: argparse.Namespace) -> bool:
    """Prints what the scenario gave, and returns whether that is right."""
    keep = given.keep / re.sub(r"\W+", "-", scenario.name) if given.keep else None
    chosen_suites = [word for suite in given.suite for word in ("--suite", suite)]
    arguments = ["--seed", str(given.seed), "--diagnose", "0", "--accept", "packaged"]
    arguments += scenario.arguments or chosen_suites
    programs = Programs(given.llama_server)
    with tempfile.TemporaryDirectory() as scratch, scenario.serving(programs, Path(scratch)) as url:
        checked = launching.check([url, *arguments], {}, keep)
    if scenario.says is None:
        is_right = checked.exit_code == 0
    else:
        is_right = checked.exit_code == 1 and any(re.search(scenario.says, row["reason"]) for row in checked.findings)
    launching.append_row(given.out, {"name": scenario.name, "seed": given.seed, "right": is_right, **checked.as_row()})
    verdicts = sum(result["verdict"] != "not-run" for result in checked.results)
    print(f"{scenario.name}: exit {checked.exit_code}, {verdicts} verdicts, {'right' if is_right else 'WRONG'}")
    for result in checked.results:
        if result in checked.findings or result["suite"] == "sense":
            print(f"  {result['verdict']} {result['check']}: {result['reason']}", flush=True)
    return is_right


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", default=[""], metavar="TEXT", help="scenarios with this in their name")
    parser.add_argument("--suite", nargs="+", default=[], help="for the healthy servers, in place of the default run")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("reports/plain_sense.jsonl"), metavar="FILE")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="keeps each run's output folder and text there")
    served_models.add_program_flag(parser)
    given = parser.parse_args()
    chosen = [scenario for scenario in SCENARIOS if any(text in scenario.name for text in given.only)]
    if not chosen:
        parser.error(f"no scenario has {' or '.join(given.only)} in its name")
    are_right = [run(scenario, given) for scenario in chosen]
    raise SystemExit(0 if all(are_right) else 1)


if __name__ == "__main__":
    main()
