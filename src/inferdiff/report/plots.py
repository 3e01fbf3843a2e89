"""The report's plots. Each is an SVG image in a ``data:`` address, or None if there is nothing to draw."""

from __future__ import annotations

import base64
import bisect
import contextlib
import io
import math
import statistics
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from inferdiff.core.results import Result
from inferdiff.core.words import printable
from inferdiff.report.history import Round
from inferdiff.report.loss import Quantized

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_RED = "#e5484d"
_AMBER = "#d08a1d"
_GREEN = "#2f9e5b"
_BLUE = "#3b82d6"
_GREY = "#8b949e"
_WIDTHS = {0: "greedy", 1: "1 beam", 2: "2 to 4 beams", 5: "5 to 19 beams", 20: "20 or more"}
"""The label of each range of beam widths, by the least width in it."""
_INK = "#010203"
"""Stands for the colour of the text, which the image picks by the page's theme."""
_THEME = "<style>svg{color:#39424e}@media (prefers-color-scheme:dark){svg{color:#c3cad4}}</style>"
_STYLE: dict[Any, Any] = {
    **dict.fromkeys(("text.color", "axes.labelcolor", "xtick.color", "ytick.color"), _INK),
    "axes.edgecolor": _GREY,
    "axes.grid": True,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 10,
    "font.family": "sans-serif",
    "font.sans-serif": ["DejaVu Sans"],
    "font.size": 9,
    "grid.alpha": 0.2,
    "grid.color": _GREY,
    "legend.frameon": False,
    "lines.markersize": 4,
    "svg.fonttype": "none",
    "svg.hashsalt": "inferdiff",
    "text.parse_math": False,
    "text.usetex": False,
}


_Lines = dict[str, tuple[Sequence[float | None], str]]
"""The lines of a plot over time, by their labels: a value for each round, and a colour."""


@dataclass
class _Image:
    address: str | None = None


@contextlib.contextmanager
def _drawing(title: str, width: float = 4.6, right: float = 0.97) -> Iterator[tuple[Axes, _Image]]:
    """Axes to draw on, and an image that gets its address when the block ends."""
    # matplotlib is slow to import, and many reports have no plot.
    import matplotlib
    from matplotlib.figure import Figure

    image = _Image()
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser draws the text, with its own fonts
        figure = Figure(figsize=(width, 2.5))
        axes = figure.add_axes((0.6 / width, 0.18, right - 0.6 / width, 0.7))  # a layout engine would double the time
        axes.set_title(title, y=1.02)
        yield axes, image
        text = io.StringIO()
        figure.savefig(text, format="svg", metadata={"Date": None}, transparent=True)
    svg = text.getvalue().replace(_INK, "currentColor").replace("<defs>", f"<defs>{_THEME}", 1)
    without_prolog = svg[svg.index("<svg") :]
    image.address = f"data:image/svg+xml;base64,{base64.b64encode(without_prolog.encode()).decode()}"


def by_position(diagnosis: Mapping[str, Any]) -> str | None:
    multiples = diagnosis.get("by_position")
    if not multiples:
        return None
    with _drawing("Where it starts: each token against its own floor") as (axes, image):
        _against_floor(axes, multiples, diagnosis.get("limit"))
        axes.set_xlabel("Output token")
    return image.address


def by_layer(diagnosis: Mapping[str, Any]) -> str | None:
    layers = diagnosis.get("by_layer")
    if not layers:
        return None
    with _drawing("Where it starts: each module against its own floor") as (axes, image):
        _against_floor(axes, [layer["multiple"] for layer in layers], diagnosis.get("limit"))
        axes.set_xlabel("Modules, in the order of execution")
        names = [layer["module"] for layer in layers]
        first_wrong = diagnosis.get("module", "")
        if first_wrong in names:
            place = names.index(first_wrong) + 1
            axes.axvline(place, color=_RED, linewidth=0.8, linestyle=":")
            side = "left" if place <= len(names) / 2 else "right"
            label = f" {printable(first_wrong)[-32:]} "
            axes.text(place, 0.98, label, transform=axes.get_xaxis_transform(), ha=side, va="top")
    return image.address


def by_suspect(diagnosis: Mapping[str, Any]) -> str | None:
    suspect = diagnosis.get("suspect") or {}
    points = [point for point in suspect.get("points", ()) if None not in point]
    if not points:
        return None
    expected, seen = zip(*points, strict=True)
    with _drawing(f"The error follows the {printable(str(suspect['name']))}") as (axes, image):
        axes.plot(expected, expected, color=_GREY, linewidth=1, label="if this is the whole cause")
        axes.plot(expected, seen, "o", color=_RED, label="the engine's error")
        axes.set_xlabel("How far the estimated setting moves a log-probability")
        axes.legend(loc="upper left")
    return image.address


def _against_floor(axes: Axes, multiples: Sequence[float | None], limit: float | None) -> None:
    """Plot errors as multiples of the floor, with the limit as a band. One that is not finite is a cross at the top."""
    finite = [min(max(size, 0.1), 1e30) if size is not None and math.isfinite(size) else math.nan for size in multiples]
    top = 100 * max([limit or 1, *(size for size in finite if not math.isnan(size))])
    places = range(1, len(finite) + 1)
    axes.plot(places, finite, color=_GREY, linewidth=1)
    wrong = [size if limit and size > limit else math.nan for size in finite]
    axes.plot(places, finite, "o", color=_GREEN if limit else _BLUE)
    axes.plot(places, wrong, "o", color=_RED)
    axes.plot(places, [top / 20 if math.isnan(size) else math.nan for size in finite], "x", color=_RED)
    if any(map(math.isnan, finite)):
        axes.text(0.99, 0.55, "\u00d7 not finite", transform=axes.transAxes, ha="right", color=_RED)
    if limit:
        axes.axhspan(0.05, limit, color=_GREEN, alpha=0.13, linewidth=0)
        axes.text(0.99, 0.03, "rounding explains this much", transform=axes.transAxes, ha="right", color=_GREEN)
    _logarithmic(axes)
    axes.set(ylim=(0.05, top), xlim=(0.5, len(finite) + 0.5))
    axes.locator_params(axis="x", integer=True, min_n_ticks=1)


def _logarithmic(axes: Axes) -> None:
    from matplotlib.ticker import EngFormatter, LogLocator

    axes.set_yscale("log")
    axes.minorticks_off()
    axes.yaxis.set_major_locator(LogLocator(numticks=6))
    axes.yaxis.set_major_formatter(lambda value, _: EngFormatter(sep="")(value) if value >= 1 else f"{value:g}")


def repetition(results: Sequence[Result]) -> str | None:
    """Repetition by beam width. None if no output repeats itself, and for the gibberish of healthy tiny models."""
    if all(result.model.startswith("tiny:") and not result.is_finding for result in results):
        return None
    widths = defaultdict(list)
    for result in results:
        for generation in result.generations:
            bucket = bisect.bisect_right([*_WIDTHS], generation["width"] or 0) - 1
            widths[bucket].append(generation["repetition"])
    widths_in_order = sorted(widths)
    repeated = [statistics.fmean(signs["repeated_ngrams"] for signs in widths[width]) for width in widths_in_order]
    flagged = [statistics.fmean(bool(signs["flags"]) for signs in widths[width]) for width in widths_in_order]
    if not any(repeated + flagged):
        return None
    with _drawing("Repetition by beam width", width=6.4) as (axes, image):
        for shift, shares, colour, label in (
            (-0.2, repeated, _BLUE, "repeated trigrams, mean"),
            (0.2, flagged, _AMBER, "degenerate outputs"),
        ):
            axes.bar([place + shift for place in range(len(shares))], shares, 0.4, color=colour, label=label)
        names = [f"{[*_WIDTHS.values()][width]}\n{len(widths[width]):,} generated" for width in widths_in_order]
        axes.set_xticks(range(len(widths)), names)
        axes.set(ylim=(0, 1.3 * max(0.05, *repeated, *flagged)))
        axes.yaxis.set_major_formatter(lambda value, _: f"{value:.0%}" if value <= 1 else "")
        axes.grid(visible=False, axis="x")
        axes.legend(ncols=2, loc="upper left")
    return image.address


def size_against_loss(models: Sequence[Quantized]) -> str | None:
    measured = [model for model in models if model.figures.get("kl", {}).get("value")]
    if not measured:
        return None
    with _drawing("Mean KL from the original", width=7.4, right=0.6) as (axes, image):
        for model, marker in zip(measured, "osD^vP*X" * len(measured), strict=False):
            kl = model.figures["kl"]
            reach = None
            if kl["low"] is not None:
                low_end = max(kl["low"], kl["value"] / 10)
                reach = [[kl["value"] - low_end], [kl["high"] - kl["value"]]]
            label = printable(model.label) + (" (has a bug)" if "bug" in model.verdicts.values() else "")
            size = model.section("loss")["bytes"] / 1e6
            axes.errorbar(size, kl["value"], reach, fmt=marker, markersize=6, capsize=3, label=f" {label}")
        _logarithmic(axes)
        axes.margins(0.1)
        low, high = axes.get_ylim()
        axes.set_ylim(10 ** math.floor(math.log10(low)), 10 ** math.ceil(math.log10(high)))
        axes.set_xlabel("Size of the weights, MB")
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1.1))
    return image.address


def trends(rounds: Sequence[Round]) -> Iterator[tuple[str, str | None]]:
    """Each plot in words, and its image. A check that a round left out counts with its last verdict."""
    failing: _Lines = {"not accepted": ([round_.failed for round_ in rounds], _RED)}
    stale = [round_.not_rechecked for round_ in rounds]
    if any(stale):
        failing["of these, not rechecked"] = stale, _AMBER
    accepted = [round_.counts["accepted"] for round_ in rounds]
    if any(accepted):
        failing["accepted"] = accepted, _BLUE
    yield _trend("Failed checks", rounds, failing)
    errors = [round_.largest_passing_error for round_ in rounds]
    if any(errors):
        yield _trend("Largest error that passed, in noise floors", rounds, {"": (errors, _GREEN)})
    losses = [_largest_loss(round_.standing) for round_ in rounds]
    if any(losses):
        yield _trend("Largest mean KL of a quantization", rounds, {"": (losses, _BLUE)})


def _trend(title: str, rounds: Sequence[Round], lines: _Lines) -> tuple[str, str | None]:
    """The first line's values in words, and the image of all lines."""
    values, _ = next(iter(lines.values()))
    listed = ", ".join("none" if value is None else f"{value:g}" for value in values)
    return f"{title}, run by run: {listed}", _over_time(title, rounds, lines)


def _largest_loss(results: Sequence[Result]) -> float | None:
    losses = [result.details["loss"] for result in results if "loss" in result.details]
    mean_kls = [loss.get("figures", {}).get("kl", {}).get("value") for loss in losses]
    return max(filter(None, mean_kls), default=None)


def _over_time(title: str, rounds: Sequence[Round], lines: _Lines) -> str | None:
    with _drawing(title) as (axes, image):
        for label, (values, colour) in lines.items():
            axes.plot([math.nan if value is None else value for value in values], "o-", color=colour, label=label)
        places = range(len(rounds) - 1, -1, -math.ceil(len(rounds) / 4))
        axes.set_xticks(places, [printable(rounds[place].started.removesuffix(" UTC")[-11:]) for place in places])
        axes.margins(x=0.12)
        axes.set_ylim(0, 1.3 * axes.get_ylim()[1])
        if any(lines):  # only counts have labels
            axes.locator_params(axis="y", integer=True)
            axes.legend(ncols=3, loc="upper left", borderaxespad=0, handlelength=1, columnspacing=1, fontsize=8)
    return image.address
