"""The figures of detection.py, from its stored measurements."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any

from inferdiff.core.options import DTYPES
from inferdiff.judge.calibration import LIMITS
from usual_rules import RULES

OURS = "inferdiff"
_TARGETS = {"quick": 0.95, "nightly": 1.0}
"""In float32."""
_LOSSY = "[float8]"
"""Nobody expects a quantized cache to meet the usual rules, so they are not blamed for it."""

Row = dict[str, Any]


def summarise(rows: Sequence[Row]) -> tuple[str, bool]:
    """The text, and whether the targets are met."""
    faults, models = [row for row in rows if "fault" in row], [row for row in rows if "results" in row]
    results = [
        result | {"model": row["name"], "experts": row["experts"]} for row in models for result in row["results"]
    ]
    ran = [each for each in results if each["verdict"] in ("pass", "diverged", "crashed")]
    healthy = [each for each in ran if not each["known"]]
    apart, faults = ([row for row in faults if row.get("held_out", False) == held] for held in (True, False))
    lines, met = _rates([row for row in faults if "by" in row])
    lines += ["", "Held out:", *_rates(apart)[0]] if apart else []
    lines += _findings(models, results, healthy) if models else []
    lines += ["", *_comparison([row for row in faults if row["profile"] == "quick"], healthy)]
    return "\n".join(lines), met and all(each["verdict"] == "pass" for each in healthy)


def _rates(faults: Sequence[Row]) -> tuple[list[str], bool]:
    lines, met = [], True
    for profile, dtype in dict.fromkeys((row["profile"], row["dtype"]) for row in faults):
        alike = [row for row in faults if (row["profile"], row["dtype"]) == (profile, dtype)]
        missed = [row["fault"] for row in alike if OURS not in row["caught"]]
        share = 1 - len(missed) / len(alike)
        lines.append(f"{profile}, {dtype}: caught {len(alike) - len(missed)} of {len(alike)} ({share:.0%})")
        lines += [f"  missed {name}" for name in missed]
        met &= dtype != "float32" or share >= _TARGETS[profile]
    return lines, met


def _findings(models: Sequence[Row], results: Sequence[Row], healthy: Sequence[Row]) -> list[str]:
    architectures = len({row["architecture"] for row in models if row["results"]})
    lines = [
        "",
        f"{len(healthy):,} results of {architectures} healthy architectures ran, "
        f"{sum(each['experts'] for each in healthy):,} of them with experts.",
        *(f"  excluded {row['name']}: {row['error']}" for row in models if row["error"]),
    ]
    left_out = Counter(
        each["known"] or each["verdict"]
        for each in results
        if each["known"] or each["verdict"] not in ("pass", "diverged", "crashed")
    )
    lines += [f"  not counted, {reason}: {count:,}" for reason, count in left_out.items()]
    for each in healthy:
        if each["verdict"] != "pass":
            lines.append(f"  UNEXPLAINED {each['model']} {each['dtype']} {each['check']}: {each['reason']}")
    shares = [
        (
            multiple / LIMITS[kind.replace("pooled/worst", "top-k/worst")][each["dtype"] != "float32"],
            f"{kind}, {each['model']} {each['dtype']} {each['check']}",
        )
        for each in healthy
        if each["verdict"] == "pass" and _LOSSY not in each["check"]
        for kind, multiple in each["multiples"].items()
    ]
    return lines + [f"  nearest to a limit: {share:.0%} of it ({where})" for share, where in sorted(shares)[-1:]]


def _comparison(faults: Sequence[Row], healthy: Sequence[Row]) -> list[str]:
    """A column stands only where the usual rules were measured too."""
    columns: dict[str, list[set[str]]] = {}
    for dtype in DTYPES:
        caught: dict[str, set[str]] = {}
        alike = [row for row in faults if row["dtype"] == dtype]
        for row in alike:
            caught.setdefault(row["fault"], set()).update(row["caught"])
        if ruled := [caught[row["fault"]] for row in alike if "by" not in row]:
            columns[f"Caught, {dtype} ({len(ruled)})"] = ruled
    for dtype in DTYPES:
        if alarms := [_alarms(each) for each in healthy if each["dtype"] == dtype and each["rules"] is not None]:
            columns[f"False alarms, {dtype} ({len(alarms):,})"] = alarms
    table = [["Rule", *columns], ["---"] * (1 + len(columns))]
    for rule in (OURS, *RULES):
        table.append([rule, *(f"{sum(rule in rules for rules in column):,}" for column in columns.values())])
    return [f"| {' | '.join(cells)} |" for cells in table]


def _alarms(result: Row) -> set[str]:
    ours = set() if result["verdict"] == "pass" else {OURS}
    return ours if _LOSSY in result["check"] else ours.union(result["rules"])
