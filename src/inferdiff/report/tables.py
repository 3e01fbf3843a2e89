"""The report's tables of checks, generated text, inputs and runs. Those of quantizations are in ``loss_tables``."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from markupsafe import Markup, escape

from inferdiff.core.results import Result
from inferdiff.core.words import plural, some
from inferdiff.report import batch, outputs
from inferdiff.report.causes import Group
from inferdiff.report.history import History, Round, Run, run_name
from inferdiff.report.markup import multiple, number, sample, table

_SHOWN_GENERATIONS = 4
"""How many generations of each result are shown. results.jsonl has them all."""


def not_run(groups: Iterable[Group]) -> Markup:
    return table(
        {
            "Why": group.first.reason,
            "Checks": some(group.checks, 12),
            "Models": some(group.models, 40),
            "Dtypes": group.dtypes,
        }
        for group in groups
    )


def is_a_ladder(result: Result) -> bool:
    """Whether a result's generations go from one beam up to wider searches, which the page shows side by side."""
    widths = {generation["width"] for generation in result.generations} - {None}
    return 1 in widths and len(widths) > 1


def ladder(result: Result, prompt: str) -> Markup:
    """The best beam after one prompt, at each width."""
    return table(
        {
            "Beams": generation["width"],
            "Best beam": outputs.with_loops(generation["text"], generation["repetition"]),
            "Score": number(generation["score"], ".4f"),
            **_repetition_cells(generation),
        }
        for generation in result.generations
        if generation["prompt"] == prompt
    )


def generations(results: Iterable[Result]) -> Markup:
    return table(
        {
            "Check": result.check,
            "Dtype": result.dtype,
            "Prompt": sample(generation["prompt"]),
            "Output": outputs.with_loops(generation["text"], generation["repetition"]),
            **_repetition_cells(generation),
        }
        for result in results
        for generation in flagged_first(result)[:_SHOWN_GENERATIONS]
    )


def flagged_first(result: Result) -> list[dict[str, Any]]:
    return sorted(result.generations, key=lambda generation: not generation["repetition"]["flags"])


def evidence(results: Iterable[Result]) -> Markup:
    return table(
        {
            "Check": result.name,
            "Dtype": result.dtype,
            "Cases": result.cases,
            "Positions": result.positions,
            "Visible at most positions": number(result.sensitivity, ".2g"),
            "What ran": "; ".join(result.paths),
            "Notes": " ".join(result.notes),
        }
        for result in results
        if result.verdict != "not-run"
    )


def metadata(rows: Iterable[Mapping[str, Any]]) -> Markup:
    differs = Markup('<span class="badge bad">differs</span>')
    return table(
        {
            "Item": row["name"],
            "Original": row["original"],
            "Converted": row["converted"],
            "Field": row["field"],
            "": "" if row["same"] else differs,
        }
        for row in rows
    )


def overflows(tokenization: Mapping[str, Any]) -> Markup:
    """The prompts that fit the context under one tokenizer, and not under the other."""
    return table(
        {
            "Fits on one side only": overflow["where"],
            f"Tokens in {tokenization['side']}": f"{overflow['tokens']:,}",
            f"Tokens in {tokenization['standard']}": f"{overflow['expected_tokens']:,}",
        }
        for overflow in tokenization["overflows"]
    )


def translations(results: Iterable[Result]) -> Markup:
    return table(
        {
            "Check": result.check,
            "Dtype": result.dtype,
            "Side": result.engine if side["name"] == "engine" else side["name"],
            "chrF": f"{side['chrf']:.1f}",
            "Degenerate": f"{side['degenerate']} of {result.details['translation']['sentences']}",
            "Repeated trigrams": f"{side['repeated_ngrams']:.1%}",
        }
        for result in results
        for side in result.details["translation"]["sides"]
    )


def other_translations(results: Iterable[Result]) -> Markup:
    """The sentences that the engine and the reference translate differently."""
    return table(
        {
            "Dtype": result.dtype,
            "Engine": sample(example["engine"]),
            "Reference": sample(example["reference"]),
            "Target": sample(example["target"]),
        }
        for result in results
        for example in result.details["translation"]["examples"]
    )


def inputs(rows: Sequence[batch.Row]) -> Markup:
    """All inputs of a finding's call."""
    with_text = any(row.text is not None for row in rows)
    return table(_input_cells(row, with_text) for row in rows)


def _input_cells(row: batch.Row, with_text: bool) -> dict[str, object]:
    label = escape(row.label)
    if row.wrong:
        label += Markup(' <span class="badge none">the wrong one</span>')
    cells: dict[str, object] = {"Input": label, "Tokens": f"{row.length:,}"}
    if with_text:
        cells["Text"] = "" if row.text is None else sample(row.text)
    cells["Ids"] = Markup("<code>{}</code>").format(row.ids)
    return cells


def curves(diagnosis: Mapping[str, Any]) -> str:
    """The figures of a finding's plots. As plain text, hundreds of them cost a browser nothing."""
    by_position = enumerate(diagnosis.get("by_position", ()), start=1)
    errors = [(f"output token {position}", error) for position, error in by_position]
    errors += [(layer["module"], layer["multiple"]) for layer in diagnosis.get("by_layer", ())]
    return "\n".join(f"{multiple(error):>11}  {where}" for where, error in errors)


def rounds(history: History) -> Markup:
    """A row for each round of the history, the latest first."""
    return table(map(_round_cells, reversed(history.rounds)))


def _round_cells(round_: Round) -> dict[str, object]:
    name = round_.started
    if len(round_.runs) > 1:
        name += f" ({plural(len(round_.runs), 'part')})"
    failed = str(round_.failed)
    if round_.not_rechecked:
        failed += f" ({round_.not_rechecked} not rechecked)"
    return {
        "Run": name,
        "Passed": round_.counts["pass"],
        "Failed": failed,
        "Accepted": round_.counts["accepted"],
        "Not run": round_.counts["not-run"],
        "What changed": Markup("<br>").join(f"{what} {old} \u2192 {new}" for what, old, new in round_.changes),
    }


def parts(runs: Sequence[Run]) -> Markup:
    """The runs that a merged report is made of."""
    return table(
        {
            "Run": run_name(run.results[0]),
            "Models": some([*dict.fromkeys(result.model for result in run.results)]),
            "Engines": some([*dict.fromkeys(result.engine_release for result in run.results)]),
            "Checks": f"{len(run.results):,}",
            "Failed": f"{sum(result.is_red for result in run.results):,}",
        }
        for run in runs
    )


def environment(runs: Sequence[Run]) -> Markup:
    """Each item of the runs' environments, with all values that it had."""
    values: dict[str, dict[str, None]] = {}  # each inner dict is an ordered set
    for run in runs:
        for name, value in ({"started": run.facts.get("started", "")} | run.setting).items():
            values.setdefault(name, {})[value] = None
        hosts = run.values("host")
        if len(hosts) > 1:
            values.setdefault("hosts", {}).update(dict.fromkeys(hosts))
            for result in run.results:
                for name, value in result.run.get("environment", {}).items():
                    values[name][str(value)] = None
    return table({"Item": name, "Value": some([*seen], 6)} for name, seen in values.items() if any(seen))


def _repetition_cells(generation: Mapping[str, Any]) -> dict[str, Any]:
    signs = generation["repetition"]
    return {
        "Repeated trigrams": f"{signs['repeated_ngrams']:.0%}",
        "Longest loop": f"{signs['loop_repeats']} times {signs['loop_unit']!r}" if signs["loop_repeats"] else "",
        "Flags": ", ".join(signs["flags"]),
    }
