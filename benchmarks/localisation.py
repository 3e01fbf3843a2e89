"""Measure how often the diagnosis names the module of a planted fault that lives in one.

    python benchmarks/localisation.py [--diagnose S]

Exit code 1 means that the module, or a part of its layer, is named for less than 90% of them.
"""

from __future__ import annotations

import argparse

from from_tests import import_from_tests
from inferdiff.diagnose.layers import layer_of

faults = import_from_tests("faults")

TARGET = 0.9


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "--diagnose", type=float, metavar="S", help="seconds for each fault (default: the quick profile's)"
    )
    seconds = parser.parse_args().diagnose
    chosen = [fault for fault in faults.CATALOGUE.values() if fault.module and not fault.shared]
    exact = near = 0
    for fault in chosen:
        *_, result = faults.run(fault, fault.checks[0], diagnose=seconds)
        named = result.diagnosis.get("module", "")
        exact += named == fault.module
        near += (layer_of(named) or named) == (layer_of(fault.module) or fault.module)
        print(f"{fault.name}\n  in {fault.module}; named {named or 'none'}. {result.diagnosis.get('needs', '')}")
    print(f"Of {len(chosen)} faults, {exact} have their module named, and {near} their module or its layer.")
    return int(near < TARGET * len(chosen))


if __name__ == "__main__":
    raise SystemExit(main())
