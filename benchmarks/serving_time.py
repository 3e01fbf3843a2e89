"""Whose the time is in a default run against a server, and whether the run sends no more than it says.

    python benchmarks/serving_time.py compare MODEL URL [FLAG]...
    python benchmarks/serving_time.py check MODEL --engine vllm [FLAG]...

The exit code is 1 if less than 80% of the checks' time goes to the server and the reference, or if more was sent.
"""

from __future__ import annotations

import contextlib
import sys
import tempfile
from pathlib import Path
from unittest import mock

from in_the_server import IN_THE_SERVER, Methods, covered, timing
from inferdiff import cli
from inferdiff.core.results import SENT, read_results
from inferdiff.reference.truth import TransformersReference

LEAST = 0.8
_IN_THE_REFERENCE: Methods = {
    TransformersReference: ("__init__", "_both_passes", "_altered", "next_logits", "freely_routed")
}


def main() -> int:
    with contextlib.ExitStack() as stack:
        spans = stack.enter_context(timing({**IN_THE_SERVER, **_IN_THE_REFERENCE}))
        out = stack.enter_context(tempfile.TemporaryDirectory())
        stack.enter_context(mock.patch.dict("os.environ", INFERDIFF_PASSES_MB="0"))
        cli.main([*sys.argv[1:], "--diagnose", "0", "--out", out])
        results, _ = read_results(Path(out))
    whole = sum(result.seconds for result in results)
    print(f"\nThe server and the reference take {covered(spans) / whole:.0%} of {whole:.0f} s; at least {LEAST:.0%}.")
    stated = results[0].run["traffic"]
    sent = {name: sum(result.details.get(SENT, {}).get(name, 0) for result in results) for name in stated}
    print(*(f"Sent {sent[name]:,} {name}, and stated at most {stated[name]:,}." for name in stated), sep="\n")
    return int(covered(spans) < LEAST * whole or any(sent[name] > stated[name] for name in stated))


if __name__ == "__main__":
    raise SystemExit(main())
