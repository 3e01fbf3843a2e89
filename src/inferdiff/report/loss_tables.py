"""The report's tables of what quantizations cost."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from markupsafe import Markup

from inferdiff.core.words import LABELS, figure
from inferdiff.report.loss import MEANINGS, MEASURED, Quantized
from inferdiff.report.markup import multiple, number, sample, table


def losses(models: Iterable[Quantized]) -> Markup:
    """Each model's verdicts, size and figures."""
    return table(
        {
            "Model": model.label,
            **{part.capitalize(): _badge(verdict) for part, verdict in model.verdicts.items()},
            "MB": number(model.bytes / 1e6 if model.bytes else None, ",.1f"),
            **{_heading(name): _estimate(name, model.figures.get(name)) for name in LABELS},
        }
        for model in models
    )


def meanings() -> Markup:
    """What each figure means. It is a list, since a phone has no room for a table of sentences."""
    entry = Markup("<dt>{}</dt><dd>{}<br><small>{} A budget looks like <code>--budget {}={}</code>.</small></dd>")
    entries = []
    for name, meaning in MEANINGS.items():
        typical = "No typical range has been measured."
        if meaning.measured:
            values = [f"{value} in {what}" for what, value in zip(MEASURED, meaning.measured, strict=True)]
            typical = f"Typical: {'; '.join(values)}."
        entries.append(entry.format(_heading(name), meaning.words, typical, name, meaning.budget))
    return Markup("<dl>{}</dl>").format(Markup().join(entries))


def splits(models: Iterable[Quantized]) -> Markup:
    """How much of the exact match each model's tokenizer, weights and runtime lose."""
    return table(_split_cells(model) for model in models if model.section("completions"))


def _split_cells(model: Quantized) -> dict[str, object]:
    completions = model.section("completions")
    exact = completions["exact"]  # of the original and of the quantized model, as is the next
    in_the_original, degenerate = completions["degenerate"]
    beside = "" if in_the_original is None else f"; original {in_the_original}"
    return {
        "Model": model.label,
        "Lines": f"{completions['cases']:,}",
        "Original": f"{exact[0]:.1%}",
        "Quantized": f"{exact[1]:.1%}",
        "Tokenizer": _estimate("exact", completions["split"].get("tokenizer")),
        "Weights": _estimate("exact", completions["split"].get("weights")),
        "Runtime": _estimate("exact", completions["split"].get("runtime")),
        "Degenerate outputs": f"{degenerate} of {completions['generations']}{beside}",
    }


def worst_tokens(models: Iterable[Quantized]) -> Markup:
    """The positions at which each model is furthest from its original."""
    return table(
        {
            "Model": model.label,
            "KL": f"{token['kl']:.3g}",
            "After": sample(token["context"]),
            "Original picks": repr(token["original"]),
            "Quantized picks": repr(token["quantized"]),
        }
        for model in models
        for token in model.section("loss").get("worst", ())
    )


def layers(models: Iterable[Quantized]) -> Markup:
    """The tensors that lose most, as multiples of what rounding to nearest loses."""
    rows = []
    for model in models:
        for result in model.results:
            for layer in result.details.get("layers", ()):
                rows.append({"Model": model.label, "Tensor": layer["name"], "Multiple": multiple(layer["multiple"])})
    return table(rows)


def _badge(verdict: str) -> Markup:
    style = {"bug": "bad", "right": "good"}.get(verdict, "none")
    return Markup('<span class="badge {}">{}</span>').format(style, verdict)


def _heading(name: str) -> str:
    return LABELS[name][0].upper() + LABELS[name][1:]


def _estimate(name: str, stored: Mapping[str, Any] | None) -> Markup:
    """A figure, with its interval and its budget below it."""
    if stored is None:
        return Markup("&ndash;")
    value, interval = figure(name, stored).split(" ", 1)
    shown = Markup("{}<br><small>{}</small>").format(value, interval)
    budget = stored.get("budget")
    if budget is not None:
        limit = f"{100 * budget:g}%" if MEANINGS[name].budget.endswith("%") else f"{budget:g}"
        shown += Markup("<br><small>budget {}</small>").format(limit)
    return shown
