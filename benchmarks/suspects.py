"""Plant small faults in a model in 16 bits, and see whether the pooled check catches and names them.

    python benchmarks/suspects.py [MODEL] [--dtype T] [--seed N] [--only TEXT]...

The exit code is 1 if the healthy model is red, a suspect is missed or estimated to no better than a quarter of its
change, or a fault that is no suspect is blamed on one.
"""

from __future__ import annotations

import argparse

from from_tests import import_from_tests
from inferdiff.core import suspects

helpers = import_from_tests("helpers")
slight = import_from_tests("slight")

FAULTS = {
    "healthy": (None, None, 1.0),
    "RoPE base x 0.95": (slight.rope_base(0.95), suspects.ROPE_BASE, 0.95),
    "attention scale x 1.01": (slight.attention_scale(1.01), suspects.ATTENTION_SCALE, 1.01),
    "temperature 1.01": (slight.temperature(1.01), suspects.TEMPERATURE, 1.01),
    "one MLP x 1.2": (slight.one_mlp(1.2), None, 1.0),
    "one attention scale x 1.2": (slight.attention_scale(1.2, layers=slice(2, 3)), None, 1.0),
}
"""For each: what plants it, the suspect that is to be named, and the factor that is to be estimated."""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", action="append", metavar="TEXT", help="only faults whose name contains this")
    given = parser.parse_args()
    met = True
    for name, (plant, suspect, factor) in FAULTS.items():
        if any(text in name for text in given.only or [""]):
            result = helpers.result_of(given.model, "pooled_scores", plant=plant, dtype=given.dtype, seed=given.seed)
            named = result.diagnosis.get("suspect", {})
            right = named.get("name") == suspect and (plant is not None or result.verdict == "pass")
            right &= not named or abs(named["estimate"] / named["model"] - factor) <= abs(factor - 1) / 4
            print(
                f"{name}: {result.verdict} in {result.seconds:.0f} s. {result.reason} {result.hint or ''}", flush=True
            )
            met &= right
    return int(not met)


if __name__ == "__main__":
    raise SystemExit(main())
