"""Plant each fault of the catalogue that is in transformers, and see whether the checks catch it on a device.

    python benchmarks/plant_faults.py [FAULT]... [--device D] [--dtype T] [--shard I/N] [--out FILE]

Exit code 0: every fault was caught, but for those that a known issue masks or that this transformers cannot have.
1: a fault was missed, or a healthy model gave a finding. 2: a fault got no verdict, or the run was stopped.
"""

from __future__ import annotations

import argparse
import importlib
import json
import signal
import sys
import time
from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Any
from unittest import mock

from inferdiff.importing import uncollected
from inferdiff.settings.flags import FLAG_NAMES, add_flags

FORMAT = 1
TESTS = Path(__file__).resolve().parents[1] / "tests"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("faults", nargs="*", metavar="FAULT", help="default: all that are expected to show")
    parser.add_argument("--dtype", choices=("float32", "bfloat16"), default="float32")
    parser.add_argument("--out", type=Path, metavar="FILE", help="gets a line of JSON for each fault, as it ends")
    add_flags(parser.add_argument, without=[name for name in FLAG_NAMES if name not in ("device", "shard")])
    given = parser.parse_args()
    sys.path.insert(0, str(TESTS))
    with uncollected():
        from inferdiff.environment import default_device, missing_device
        from inferdiff.runner import writer

        catalogue = importlib.import_module("faults").CATALOGUE
        trials = importlib.import_module("faults.trial")
    device = given.inferdiff_device or default_device()
    index, count = given.inferdiff_shard or (1, 1)
    if reason := missing_device(device):
        parser.error(f"{reason}.")
    for name in given.faults:
        if name not in catalogue or not trials.is_expected(catalogue[name], "float32"):
            parser.error(f"tests/faults has no fault named {name} that needs only transformers.")
    names = given.faults or [name for name, fault in catalogue.items() if trials.is_expected(fault, given.dtype)]
    names = sorted(names, key=lambda name: catalogue[name].model)[index - 1 :: count]
    if given.out:
        given.out.write_text("")
    stops: list[int] = []

    def stop(number: int, frame: object) -> None:
        stops.append(number)  # pytest swallows the exception
        raise KeyboardInterrupt

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, stop)
    outcomes: Counter[str] = Counter()
    with mock.patch.object(writer, "write_report", lambda summary, folder: folder):  # nobody would see these pages
        for name in names:
            row = _row(trials, catalogue[name], device, given.dtype)
            if stops:
                break
            outcomes[row["outcome"]] += 1
            print(f"{name}: {row['outcome']}. {row['reason']}", flush=True)
            if given.out:
                with given.out.open("a", encoding="utf-8") as file:
                    file.write(json.dumps({"format": FORMAT, "device": device, "planned": len(names), **row}) + "\n")
    print(f"Of {len(names)} faults in {given.dtype} on {device}: {outcomes[trials.CAUGHT]} caught.")
    if outcomes[trials.MISSED] or outcomes[trials.ALARM]:
        return 1
    return 2 if stops or outcomes[trials.NOT_RUN] or not outcomes[trials.CAUGHT] else 0


def _row(trials: Any, fault: Any, device: str, dtype: str) -> dict[str, Any]:
    started = time.monotonic()
    try:
        trial = trials.trial(fault, device, dtype)
    except (Exception, KeyboardInterrupt) as error:  # one fault that cannot be planted must not cost the others
        trial = trials.Trial(fault.name, dtype, trials.NOT_RUN, f"The run failed: {error!r}")
    return asdict(trial) | {"seconds": round(time.monotonic() - started, 1)}


if __name__ == "__main__":
    sys.exit(main())
