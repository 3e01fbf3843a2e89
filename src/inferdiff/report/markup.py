"""The HTML that the report's tables are built from. Every cell is escaped here."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from markupsafe import Markup, escape

_MOST_ROWS = 2000


def table(rows: Iterable[Mapping[str, object]]) -> Markup:
    """A table whose headings are the keys of the first row. It is empty if there are no rows."""
    rows = list(rows)
    if not rows:
        return Markup()
    head = "".join(f'<th scope="col">{escape(name)}</th>' for name in rows[0])
    body = "".join(map(_row, rows[:_MOST_ROWS]))
    left_out = len(rows) - _MOST_ROWS
    more = f'<p class="quiet">results.jsonl has {left_out:,} more.</p>' if left_out > 0 else ""
    element = f'<table class="rows"><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>'
    return Markup(f'<div class="scroll">{element}</div>{more}')


def _row(row: Mapping[str, object]) -> str:
    """One row. Each cell carries its heading, since a phone shows the cells one under the other."""
    cells = "".join(f'<td data-label="{escape(name)}">{escape(value)}</td>' for name, value in row.items())
    return f"<tr>{cells}</tr>\n"


def sample(text: str) -> Markup:
    """A prompt or a generated text, which may run from right to left."""
    return Markup('<samp dir="auto">{}</samp>').format(text)


def number(value: float | None, style: str) -> str:
    return "" if value is None else format(value, style)


def multiple(value: float | None) -> str:
    """A multiple of the noise floor. A stored ``None`` is one that was not finite."""
    if value is None:
        return "not finite"
    if value < 100:
        return f"{value:.1f}"
    if value < 1e9:
        two_digits = float(f"{value:.2g}")
        return f"{two_digits:,.0f}"
    return f"{value:.0e}"
