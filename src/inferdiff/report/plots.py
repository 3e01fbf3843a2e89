"""The report's plots, as images inside the page."""

from __future__ import annotations

import base64
import io
from collections.abc import Sequence

from inferdiff.report.loss import Quantized


def size_against_loss(models: Sequence[Quantized]) -> str | None:
    """A ``data:`` address."""
    measured = [model for model in models if model.figures.get("kl", {}).get("value")]
    if not measured:
        return None
    from matplotlib.figure import Figure  # slow to import, and most reports have no plot

    axes = (plot := Figure(figsize=(7, 3.4), layout="constrained")).add_subplot()
    for model, marker in zip(measured, "osD^vP*X" * len(measured), strict=False):
        kl = model.figures["kl"]
        reach = (
            None
            if kl["low"] is None
            else [[kl["value"] - max(kl["low"], kl["value"] / 10)], [kl["high"] - kl["value"]]]
        )
        label = model.label + (" (has a bug)" if "bug" in (model.runtime, model.weights) else "")
        axes.errorbar(
            model.section("loss")["bytes"] / 1e6, kl["value"], reach, fmt=marker, capsize=3, label=f" {label}"
        )
    axes.set(xlabel="Size of the weights, MB", ylabel="Mean KL from the original", yscale="log")
    axes.margins(0.1)
    axes.grid(alpha=0.3)
    for text in plot.legend(loc="outside right upper", frameon=False).get_texts():
        text.set_parse_math(False)
    plot.savefig(image := io.BytesIO(), format="svg", metadata={"Date": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(image.getvalue()).decode()}"
