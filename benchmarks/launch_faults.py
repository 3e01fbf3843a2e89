"""Count the planted faults that `check --against engine` finds, and those whose flags it names.

    python benchmarks/launch_faults.py [--only TEXT...] [--shard K/N] [--model FAMILY] [--out FILE] [--keep FOLDER]
    python benchmarks/launch_faults.py --out FILE --report      # only sums up what FILE has

The faults are in tests/faults/with_flags.py. One counts as named if the findings together name its flags and no other.
Each run of a fault adds a line to --out, and the last line of each fault counts.
"""

from __future__ import annotations

import argparse
import shlex
import statistics
from pathlib import Path
from typing import Any

import launching
import served_models
from from_tests import import_from_tests
from launching import Row


def run(fault: Any, program: Path, model: Path, keep: Path | None = None) -> Row:
    command = fault.command(program, model)
    arguments = ["--against", "engine", "--suite", "launch", "--", *command]
    checked = launching.check(arguments, fault.variables(), keep)
    named = sorted({flag for finding in checked.findings for flag in finding["diagnosis"].get("flags", ())})
    is_found = checked.exit_code == 1 and bool(checked.findings)
    return {
        "fault": fault.name,
        "held_out": fault.name in import_from_tests("faults.with_flags").HELD_OUT,
        "engine": fault.engine.name,
        "model": fault.model,
        "command": shlex.join(command),
        "flags": fault.flags,
        "named": named,
        "is_found": is_found,
        "is_named": is_found and fault.is_named_by(named),
        "starts": max((result["details"].get("starts", 0) for result in checked.results), default=0),
        **checked.as_row(),
    }


def outcome(row: Row) -> str:
    if row["is_named"]:
        return "named"
    if row["is_found"]:
        return f"found, but names {' '.join(row['named']) or 'no flag'}"
    return "missed" if row["exit_code"] == 0 else f"exit code {row['exit_code']}"


def report(rows: list[Row]) -> None:
    latest = list({row["fault"]: row for row in rows}.values())
    print("| Fault | Server | Model | Flags | Outcome | Starts | Seconds |\n" + "|---" * 7 + "|")
    for row in latest:
        cells = [row["fault"], row["engine"], row["model"], " ".join(row["flags"]), outcome(row)]
        print(f"| {' | '.join(cells)} | {row['starts']} | {row['seconds']:.0f} |")
    print("\n| Faults | Planted | Found | Named exactly | Median starts | Most starts | Median seconds |")
    print("|---" * 7 + "|")
    groups = {
        "Tuned on": [row for row in latest if not row["held_out"]],
        "Held out": [row for row in latest if row["held_out"]],
        "All": latest,
    }
    for title, group in groups.items():
        if group:
            starts = [row["starts"] for row in group]
            figures = [len(group), sum(row["is_found"] for row in group), sum(row["is_named"] for row in group)]
            figures += [
                statistics.median(starts),
                max(starts),
                round(statistics.median(row["seconds"] for row in group)),
            ]
            print(f"| {title} | {' | '.join(f'{figure:g}' for figure in figures)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    launching.add_fault_flags(parser)
    served_models.add_program_flag(parser)
    parser.add_argument("--out", type=Path, default=Path("reports/launch_faults.jsonl"), metavar="FILE")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="keeps each fault's output folder and text there")
    parser.add_argument("--report", action="store_true", help="runs nothing")
    given = parser.parse_args()
    programs = served_models.Programs(given.llama_server)
    for fault in [] if given.report else launching.chosen_faults(given):
        keep = given.keep / fault.name if given.keep else None
        row = run(fault, fault.engine.program(programs), programs.model(fault.model), keep)
        launching.append_row(given.out, row)
        print(f"{fault.name}: {outcome(row)}, {row['starts']} starts, {row['seconds']:.0f} s", flush=True)
    report(launching.read_rows(given.out))


if __name__ == "__main__":
    main()
