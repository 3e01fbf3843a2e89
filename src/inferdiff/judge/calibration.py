"""Every threshold of the judge, as multiples of the measured noise floor.

``scripts/calibrate.py`` measures what healthy runs reach; docs/judging.md has the figures.
"""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Limits:
    median: float
    """For the median position: a small systematic fault."""
    worst: float
    """For any one position: a local fault."""


LIMITS = {
    "logits": Limits(median=4.0, worst=10.0),
    "top-k": Limits(median=5.0, worst=12.0),
    "token": Limits(median=5.0, worst=15.0),
}
"""For each kind of evidence that an engine gives position by position."""

BEAM_SCORE = 12.0
"""For a summed score, whose floor is the root of the summed squares of its tokens' floors."""

TIE = 12.0
"""Two tokens, or two beams, are tied if their true scores are this close."""

ROUTER_TIE = 8.0
"""The same for two experts, against the largest rounding error in that router's scores."""

ROUTER_TIE_ULPS = 1000.0
"""The same where only the truth ran, in float32 units in the last place of the router's best score."""

MIN_POSITIONS = 8
"""A median needs this many positions, and so does a check before it may pass."""

LIKELY_TOKENS = 32
"""The floor of one token's score is measured over this many of the likeliest tokens."""

FLOOR_ULPS = 2000.0
"""A floor above this many units in the last place, plus one for each token of context, is not rounding."""

FLOOR_SHARE = 0.5
"""Nor is a floor above this share of the logits' size, whatever the dtype."""

FLOOR_GROWTH = 8.0
"""How far the floor may grow after a golden pinned it."""
