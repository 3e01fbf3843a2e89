"""Confirm, without inferdiff's checks, that each planted fault needs just its flags, and measure its size.

    python benchmarks/confirm_launch_faults.py [--only TEXT...] [--shard K/N] [--model FAMILY]

Each command is started with and without the fault, and gets the same greedy requests. The size is the RMS difference of
the top log-probabilities, up to the first token that differs. With any one of its flags out of effect, the fault must
leave them as they are. "The flag alone" is what taking the flag out changes in a healthy server, for comparison.
"""

from __future__ import annotations

import argparse
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import urllib3

import launching
import served_models
from inferdiff.inputs import prose

Prompts = list[list[int]]
Reply = list[tuple[str, dict[str, float]]]
"""Each token, with the log-probabilities of the likeliest."""

_NEW_TOKENS = {
    "decoding": 24,
    "load": 12,
    "speculation": 64,
    "joining": 6,
    "long reply": 200,
    "paragraph": 64,
    "overflow": 32,
    "overflows": 32,
    "document": 24,
    "two cuts": 24,
    "short after long": 24,
    "shared prefix": 24,
}
_SLICES = range(0, 400, 50)
_REQUESTS: dict[str, Callable[[list[int]], list[Prompts]]] = {
    "prefill": lambda text: [[text[start : start + 60]] for start in _SLICES],
    "decoding": lambda text: [[text[start : start + 20]] for start in _SLICES],
    "long": lambda text: [[text[start : start + 1300 + start // 7]] for start in _SLICES[:6]],
    "load": lambda text: [[text[start + 30 * row : start + 37 * row + 20] for row in range(3)] for start in _SLICES],
    "cache": lambda text: [[text[:270] + text[start + 300 : start + 310]] for start in _SLICES],
    "shift": lambda text: [[text[:20] + text[20 + start // 2 : 400 + start // 10]] for start in _SLICES],
    "speculation": lambda text: [[text[start : start + 40] * 3] for start in _SLICES],
    "return": lambda text: [[text[start * 10 % 1000 :][:200] + text[start : start + 5]] for start in _SLICES],
    "joining": lambda text: [[text[start : start + 20], text[start + 20 : start + 620]] for start in _SLICES[:4]],
    "long reply": lambda text: [[text[start : start + 20]] for start in _SLICES[:3]],
    "paragraph": lambda text: [[text[start : start + 230]] for start in _SLICES[:4]],
    "overflow": lambda text: [[text[start : start + 2036]] for start in _SLICES[:2]],
    "overflows": lambda text: [[text[start : start + 2044]] for start in _SLICES[:6]],
    "document": lambda text: [[text[start : start + 540 + start // 7]] for start in _SLICES[:6]],
    "two cuts": lambda text: [
        [prompt]
        for part in (text[start * 4 :] for start in _SLICES[:6])
        for prompt in (part[:400], part[:40] + part[140:230] + part[320:401])
    ],
    "short after long": lambda text: [[text[start * 4 :][: 20 if start % 100 else 230]] for start in _SLICES],
    "shared prefix": lambda text: [[text[:300] + text[start : start + 10] for start in range(300, 540, 20)]],
}
"""For each path, the requests that take it. The prompts of one request run together."""


@dataclass(frozen=True)
class Difference:
    rms: float
    other_tokens: int
    """Replies in which a token differs."""

    def __str__(self) -> str:
        return f"{self.rms:.2g}" + (f", {self.other_tokens} replies differ" if self.other_tokens else "")


def difference(first: Sequence[Reply], second: Sequence[Reply]) -> Difference:
    gaps = []
    other_tokens = 0
    for reply, other in zip(first, second, strict=True):
        for (token, scores), (other_token, other_scores) in zip(reply, other, strict=False):
            lowest = min(other_scores.values(), default=0.0)  # bounds the score of a token that is not listed
            if other_scores:
                gaps += [score - other_scores.get(name, min(lowest, score)) for name, score in scores.items()]
            if token != other_token:
                other_tokens += 1
                break
    return Difference(math.hypot(*gaps) / math.sqrt(len(gaps) or 1), other_tokens)


def replies_of(command: Sequence[str], variables: dict[str, str], path: str) -> list[Reply]:
    with launching.serving(command, variables) as url:
        english = " ".join(prose.passages())[:9000]
        text = _post(f"{url}/tokenize", {"content": english, "prompt": english})["tokens"]
        settings = {"max_tokens": _NEW_TOKENS.get(path, 2), "temperature": 0, "logprobs": 10, "ignore_eos": True}
        responses = [_post(f"{url}/v1/completions", settings | {"prompt": rows}) for rows in _REQUESTS[path](text)]
    return [_reply(choice) for response in responses for choice in response["choices"]]


def _post(url: str, body: dict[str, Any]) -> Any:
    response = urllib3.request("POST", url, json=body, timeout=600)
    if response.status != 200:
        raise SystemExit(f"{url} answered {response.status}: {response.data[:300]!r}")
    return response.json()


def _reply(choice: dict[str, Any]) -> Reply:
    logprobs = choice["logprobs"]
    if not logprobs:  # llama-server lists no token of a reply that is not valid UTF-8
        return [(choice["text"], {})]
    if "content" not in logprobs:
        return list(zip(logprobs["tokens"], logprobs["top_logprobs"], strict=True))
    steps = logprobs["content"]
    return [(str(step["id"]), {str(top["id"]): top["logprob"] for top in step["top_logprobs"]}) for step in steps]


def confirm(fault: Any, programs: served_models.Programs) -> bool:
    """Prints the fault's line of the table, and returns whether it needs just its flags."""
    program = fault.engine.program(programs)
    planted = fault.variables()

    @functools.cache
    def replies(without: Any, is_planted: bool) -> list[Reply]:
        command = fault.command(program, programs.model(fault.model), without)
        return replies_of(command, planted if is_planted else planted | {"PLANTED_FAULT": ""}, fault.path)

    size = difference(replies(None, False), replies(None, True))
    left = [difference(replies(need, False), replies(need, True)) for need in fault.needs]
    healthy = [difference(replies(None, False), replies(need, False)) for need in fault.needs]
    shows = size.rms > 1e-3 or size.other_tokens > 0
    is_confirmed = shows and all(rest.rms <= size.rms / 20 and not rest.other_tokens for rest in left)
    cells = [fault.name, fault.model, " ".join(fault.flags), size, "; ".join(map(str, left))]
    cells += ["; ".join(f"{change.rms:.2g}" for change in healthy), "yes" if is_confirmed else "NO"]
    print(f"| {' | '.join(map(str, cells))} |", flush=True)
    return is_confirmed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    launching.add_fault_flags(parser)
    served_models.add_program_flag(parser)
    given = parser.parse_args()
    faults = launching.chosen_faults(given)
    print("| Fault | Model | Flags | Size | Without each flag | The flag alone | Confirmed |\n" + "|---" * 7 + "|")
    confirmed = [confirm(fault, served_models.Programs(given.llama_server)) for fault in faults]
    raise SystemExit(0 if all(confirmed) else 1)


if __name__ == "__main__":
    main()
