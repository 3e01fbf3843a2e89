"""The report's tables. pandas shapes and renders them; every cell is escaped here first."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import pandas as pd
from markupsafe import Markup, escape

from inferdiff.report.loss import LABELS, Quantized, figure
from inferdiff.report.results import NOT_APPLICABLE, Result
from inferdiff.report.summary import Group

_DTYPES = {"any": "any dtype"}
_SHOWN_GENERATIONS = 4
"""For each result. results.jsonl has them all."""


def matrix(results: Sequence[Result], anchors: Mapping[int, str]) -> Markup:
    """Checks that ran down, dtypes across. ``anchors`` maps the ``id`` of a finding to its place in the page."""
    ran = {result.name for result in results if result.verdict != "not-run"}
    dtypes = {result.dtype for result in results if result.verdict != "not-run"}
    results = [result for result in results if result.name in ran and result.dtype in dtypes] or results
    cells = pd.DataFrame(
        {
            "Check": _tip(result.name, result.promise),
            "dtype": _cell(_DTYPES.get(result.dtype, result.dtype)),
            "cell": _verdict(result, anchors),
        }
        for result in results
    )
    table = cells.pivot_table(index="Check", columns="dtype", values="cell", aggfunc="<br>".join, sort=False)
    return _render(table.rename_axis(columns=None).fillna("&ndash;").reset_index(), "matrix")


def not_run(groups: Iterable[Group]) -> Markup:
    return _table(
        {
            "Why": group.first.reason,
            "Checks": Markup("<br>").join(group.checks),
            "Models": ", ".join(dict.fromkeys(result.model for result in group.results)),
            "Dtypes": group.dtypes,
        }
        for group in groups
    )


def ladder(result: Result, prompt: str) -> Markup:
    return _table(
        {"Beams": each["width"], "Best beam": _text(each["text"]), "Score": _number(each["score"], ".4f")}
        | _signs(each)
        for each in result.generations
        if each["prompt"] == prompt
    )


def generations(results: Iterable[Result]) -> Markup:
    rows = []
    for result in results:
        flagged_first = sorted(result.generations, key=lambda each: not each["repetition"]["flags"])
        rows += [
            {
                "Check": result.check,
                "Dtype": result.dtype,
                "Prompt": _text(each["prompt"]),
                "Output": _text(each["text"]),
            }
            | _signs(each)
            for each in flagged_first[:_SHOWN_GENERATIONS]
        ]
    return _table(rows)


def evidence(results: Iterable[Result]) -> Markup:
    return _table(
        {
            "Check": result.name,
            "Dtype": result.dtype,
            "Cases": result.cases,
            "Positions": result.positions,
            "Smallest visible error": _number(result.sensitivity, ".2g"),
            "What ran": "; ".join(result.paths),
            "Notes": " ".join(result.notes),
        }
        for result in results
        if result.verdict != "not-run"
    )


def metadata(rows: Iterable[Mapping[str, Any]]) -> Markup:
    differs = Markup('<span class="badge bad">differs</span>')
    return _table(
        {"Item": row["name"], "Original": row["original"], "Converted": row["converted"], "Field": row["field"]}
        | {"": "" if row["same"] else differs}
        for row in rows
    )


def overflows(found: Mapping[str, Any]) -> Markup:
    return _table(
        {
            "Fits on one side only": each["where"],
            f"Tokens in {found['side']}": f"{each['tokens']:,}",
            f"Tokens in {found['standard']}": f"{each['expected_tokens']:,}",
        }
        for each in found["overflows"]
    )


def translations(results: Iterable[Result]) -> Markup:
    return _table(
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
    return _table(
        {"Dtype": result.dtype} | {side.capitalize(): _text(each[side]) for side in ("engine", "reference", "target")}
        for result in results
        for each in result.details["translation"]["examples"]
    )


def losses(models: Iterable[Quantized]) -> Markup:
    def badge(verdict: str) -> Markup:
        return Markup('<span class="badge {}">{}</span>').format(
            {"bug": "bad", "right": "good"}.get(verdict, "none"), verdict
        )

    return _table(
        {"Model": model.label, "Runtime": badge(model.runtime), "Weights": badge(model.weights)}
        | {"MB": _number(size / 1e6 if (size := model.section("loss").get("bytes")) else None, ",.1f")}
        | {label[0].upper() + label[1:]: _estimate(name, model.figures.get(name)) for name, label in LABELS.items()}
        for model in models
    )


def splits(models: Iterable[Quantized]) -> Markup:
    return _table(
        {"Model": model.label, "Lines": f"{found['cases']:,}", "Original": f"{found['exact'][0]:.1%}"}
        | {"Quantized": f"{found['exact'][1]:.1%}"}
        | {
            part.capitalize(): _estimate("exact", found["split"].get(part))
            for part in ("tokenizer", "weights", "runtime")
        }
        | {"Degenerate outputs": "{1} of {2}; original {0}".format(*found["degenerate"], found["generations"])}
        for model in models
        if (found := model.section("completions"))
    )


def worst_tokens(models: Iterable[Quantized]) -> Markup:
    return _table(
        {"Model": model.label, "KL": f"{each['kl']:.3g}", "After": _text(each["context"])}
        | {"Original picks": repr(each["original"]), "Quantized picks": repr(each["quantized"])}
        for model in models
        for each in model.section("loss").get("worst", ())
    )


def environment(run: Mapping[str, Any]) -> Markup:
    facts = {name: run.get(name, "") for name in ("started", "profile", "seed")} | run.get("environment", {})
    return _table({"Item": name, "Value": value} for name, value in facts.items())


def _verdict(result: Result, anchors: Mapping[int, str]) -> str:
    if result.is_finding:
        link = Markup('<a class="badge bad" href="#{}">{}</a>')
        return str(link.format(anchors[id(result)], result.verdict))
    if result.verdict == "not-run":
        label = "does not apply" if result.kind == NOT_APPLICABLE else "not run"
        return str(Markup('<span class="badge none" title="{}">{}</span>').format(result.reason, label))
    worst = max((value or 0.0 for value in result.multiples.values()), default=None)
    size = "" if worst is None else Markup(" <small>{}&times;</small>").format(f"{worst:.1f}")
    return str(Markup('<span class="badge good" title="{}">pass</span>{}').format(result.reason, size))


def _signs(generation: Mapping[str, Any]) -> dict[str, Any]:
    signs = generation["repetition"]
    return {
        "Repeated trigrams": f"{signs['repeated_ngrams']:.0%}",
        "Longest loop": f"{signs['loop_repeats']} times {signs['loop_unit']!r}" if signs["loop_repeats"] else "",
        "Flags": ", ".join(signs["flags"]),
    }


def _estimate(name: str, stored: Mapping[str, Any] | None) -> Markup:
    if stored is None:
        return Markup("&ndash;")
    return Markup("{}<br><small>{}</small>").format(*figure(name, stored).split(" ", 1))


def _number(value: float | None, style: str) -> str:
    return "" if value is None else format(value, style)


def _text(text: str) -> Markup:
    return Markup('<samp dir="auto">{}</samp>').format(text)


def _tip(text: str, tip: str) -> str:
    return _cell(Markup('<span title="{}">{}</span>').format(tip, text))


def _cell(value: object) -> str:
    # pandas would show these three as backslash escapes.
    return str(escape(value)).translate({ord(char): f"&#{ord(char)};" for char in "\t\n\r"})


def _table(rows: Iterable[Mapping[str, object]]) -> Markup:
    table = pd.DataFrame({name: _cell(value) for name, value in row.items()} for row in rows)
    return Markup() if table.empty else _render(table, "plain")


def _render(table: pd.DataFrame, style: str) -> Markup:
    # pandas turns two spaces into no-break spaces, which would change text that is copied from the page.
    html = table.to_html(index=False, escape=False, border=0, justify="left", classes=style)
    return Markup('<div class="scroll">{}</div>').format(Markup(html.replace("&nbsp;", " ")))
