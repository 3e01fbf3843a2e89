"""Run the scripts of a run's findings where inferdiff cannot be imported, and count those that show their finding."""

from __future__ import annotations

import argparse
import contextlib
from collections import Counter
from pathlib import Path

from forking import Forks
from inferdiff.core.results import read_results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="the output folder of a run or a sweep")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="take only every Nth finding")
    parser.add_argument("--healthy", action="store_true", help="also run each on tiny:llama, or on tiny:t5")
    options = parser.parse_args()
    findings = [result for result in read_results(options.folder)[0] if result.repro][:: options.every]
    counts: Counter[str] = Counter()
    with contextlib.closing(Forks()) as forks:
        for finding in findings:
            script = options.folder / str(finding.repro)
            if "from inferdiff import" in (text := script.read_text(encoding="utf-8")):
                counts["need inferdiff"] += 1
                continue
            runs: list[tuple[str, list[str], int]] = [("on their own model", [], 1)]
            if options.healthy and "tiny:<model_type>" in text:
                runs.append(("on a healthy one", ["tiny:t5" if "Seq2Seq" in text else "tiny:llama"], 0))
            for where, arguments, right in runs:
                code, output = forks.run(script, *arguments)
                counts[f"exit {code} {where}"] += 1
                if code != right:
                    print(f"{script.name} exits {code} {where}: {output.strip().splitlines()[-1:]}", flush=True)
    print(f"Of {len(findings)} scripts:", *(f"{count} {what}" for what, count in sorted(counts.items())), sep="\n  ")


if __name__ == "__main__":
    main()
