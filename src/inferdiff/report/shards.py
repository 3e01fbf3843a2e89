"""What a shard stores about its job, and whether some shards make up a whole one."""

from __future__ import annotations

import hashlib
import json
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from inferdiff.report.history import Run

_LISTED = 8


def stored(shard: tuple[int, int], filled: int, job: object) -> dict[str, Any]:
    """A shard's record in its results. The first ``filled`` shards have checks, and all must have the same ``job``."""
    digest = hashlib.sha256(json.dumps([shard[1], job], sort_keys=True, default=str).encode()).hexdigest()[:12]
    return {"index": shard[0], "count": shard[1], "filled": filled, "job": digest}


def gap(runs: Sequence[Run]) -> str | None:
    """Why the latest shards among these runs are not one whole job."""
    sharded = [run for run in runs if run.facts.get("shard")]
    latest = [run.facts for run in sharded if not run.age]
    if not latest:
        return None
    shard = latest[0]["shard"]
    if any(facts["shard"]["job"] != shard["job"] for facts in latest):
        return f"These shards are of different jobs: {_difference(latest)}."
    given = Counter(run.facts["shard"]["index"] for run in sharded if run.facts["shard"]["job"] == shard["job"])
    names = {index: f"{index}/{shard['count']}" for index in range(1, shard["filled"] + 1)}
    if missing := [name for index, name in names.items() if not given[index]]:
        listed = ", ".join(missing[:_LISTED]) + (" and more" if missing[_LISTED:] else "")
        return f"Shard {listed} is missing." if len(missing) == 1 else f"Shards {listed} are missing."
    most = max(names, key=given.__getitem__)
    least = min(names, key=given.__getitem__)
    if given[most] != given[least]:  # each as often as the others is a history of whole jobs
        return f"Shard {names[most]} is given more often than shard {names[least]}."
    return None


def _difference(runs: Sequence[dict[str, Any]]) -> str:
    values_by_name = {"the number of shards": {facts["shard"]["count"] for facts in runs}}
    for fact in ("seed", "profile", "prompts"):
        values_by_name[f"the {fact}"] = {str(facts.get(fact)) for facts in runs}
    for name, values in values_by_name.items():
        if len(values) > 1:
            return f"they differ in {name} ({', '.join(sorted(map(str, values)))})"
    return "they differ in their models, checks, devices or options, or in the release of inferdiff"
