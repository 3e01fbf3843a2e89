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
"""The share of faults that each profile is to catch in float32."""
_LOSSY = "[float8]"
"""Nobody expects a quantized cache to meet the usual rules, so they are not blamed for it."""

Row = dict[str, Any]


def summarise(rows: Sequence[Row]) -> tuple[str, bool]:
    """The text of the figures, and whether the targets are met."""
    faults = [row for row in rows if "fault" in row and not row.get("held_out")]
    held_out = [row for row in rows if row.get("held_out")]
    models = [row for row in rows if "results" in row]
    results = [
        result | {"model": row["name"], "experts": row["experts"]} for row in models for result in row["results"]
    ]
    counted = [result for result in results if _counts(result)]
    lines, met = _rates([row for row in faults if "by" in row])
    if held_out:
        lines += ["", "Held out:", *_rates(held_out)[0]]
    if models:
        lines += _findings(models, results, counted)
    lines += ["", *_comparison([row for row in faults if row["profile"] == "quick"], counted)]
    return "\n".join(lines), met and all(result["verdict"] == "pass" for result in counted)


def _counts(result: Row) -> bool:
    """Whether a healthy model's result has a verdict that no known issue explains."""
    return result["verdict"] in ("pass", "diverged", "crashed") and not result["known"]


def _rates(faults: Sequence[Row]) -> tuple[list[str], bool]:
    """The share of faults that is caught in each profile and dtype, and whether the targets are met."""
    lines = []
    met = True
    for profile, dtype in dict.fromkeys((row["profile"], row["dtype"]) for row in faults):
        alike = [row for row in faults if (row["profile"], row["dtype"]) == (profile, dtype)]
        missed = [row["fault"] for row in alike if OURS not in row["caught"]]
        share = 1 - len(missed) / len(alike)
        lines.append(f"{profile}, {dtype}: caught {len(alike) - len(missed)} of {len(alike)} ({share:.0%})")
        lines += [f"  missed {name}" for name in missed]
        met &= dtype != "float32" or share >= _TARGETS[profile]
    return lines, met


def _findings(models: Sequence[Row], results: Sequence[Row], counted: Sequence[Row]) -> list[str]:
    """What the healthy models gave: how many results count, each false alarm, and the pass nearest to a limit."""
    architectures = len({row["architecture"] for row in models if row["results"]})
    lines = [
        "",
        f"{len(counted):,} results of {architectures} healthy architectures ran, "
        f"{sum(result['experts'] for result in counted):,} of them with experts.",
        *(f"  excluded {row['name']}: {row['error']}" for row in models if row["error"]),
    ]
    left_out = Counter(result["known"] or result["verdict"] for result in results if not _counts(result))
    lines += [f"  not counted, {reason}: {count:,}" for reason, count in left_out.items()]
    shares_of_limits = []
    for result in counted:
        where = f"{result['model']} {result['dtype']} {result['check']}"
        if result["verdict"] != "pass":
            lines.append(f"  UNEXPLAINED {where}: {result['reason']}")
        elif _LOSSY not in result["check"]:
            for kind, multiple in result["multiples"].items():
                shares_of_limits.append((multiple / _limit(kind, result["dtype"]), f"{kind}, {where}"))
    if shares_of_limits:
        share, where = max(shares_of_limits)
        lines.append(f"  nearest to a limit: {share:.0%} of it ({where})")
    return lines


def _limit(kind: str, dtype: str) -> float:
    in_float32, in_16_bits = LIMITS[kind.replace("pooled/worst", "top-k/worst")]
    return in_float32 if dtype == "float32" else in_16_bits


def _comparison(faults: Sequence[Row], counted: Sequence[Row]) -> list[str]:
    """The table of inferdiff against the usual rules. A column stands only where those were measured too."""
    columns: dict[str, list[set[str]]] = {}
    for dtype in DTYPES:
        caught: dict[str, set[str]] = {}
        alike = [row for row in faults if row["dtype"] == dtype]
        for row in alike:
            caught.setdefault(row["fault"], set()).update(row["caught"])
        if ruled := [caught[row["fault"]] for row in alike if "by" not in row]:
            columns[f"Caught, {dtype} ({len(ruled)})"] = ruled
    for dtype in DTYPES:
        alarms = [_alarms(result) for result in counted if result["dtype"] == dtype and result["rules"] is not None]
        if alarms:
            columns[f"False alarms, {dtype} ({len(alarms):,})"] = alarms
    table = [["Rule", *columns], ["---"] * (1 + len(columns))]
    for rule in (OURS, *RULES):
        table.append([rule, *(f"{sum(rule in rules for rules in column):,}" for column in columns.values())])
    return [f"| {' | '.join(cells)} |" for cells in table]


def _alarms(result: Row) -> set[str]:
    """The rules that raise an alarm on a healthy result, with inferdiff among them if it does."""
    alarms = set() if _LOSSY in result["check"] else set(result["rules"])
    if result["verdict"] != "pass":
        alarms.add(OURS)
    return alarms
