"""Bring results that an earlier release stored up to the present format.

Such a result may lack the records of what was compared, its kind of cache, or its part of a quantized model. These are
inferred from its check's name.
The names here are those in stored files: they stay as they are when a check is renamed.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from inferdiff.core.compared import BY_POSITION, Against, Aspect, Compared

_ASPECT_OF_SUITE = {
    "conversion": Aspect.SETTINGS,
    "tokenization": Aspect.IDS,
    "chat": Aspect.REPLIES,
    "sampling": Aspect.SAMPLER,
    "state": Aspect.CALLS,
    "constrained": Aspect.CONSTRAINED,
}
_ASPECT_OF_CHECK = {
    "config_is_loaded_as_written": Aspect.SETTINGS,
    "weights_lose_only_their_bits": Aspect.WEIGHTS,
    "loss_on_text": Aspect.LOSS,
    "loss_on_code_completions": Aspect.LOSS,
}
_PART_OF_CHECK = {"runtime_equals_dequantized": "runtime", "weights_lose_only_their_bits": "weights"}


def inferred_records(stored: Mapping[str, Any]) -> list[Compared]:
    """The records of a result that was stored without any. Its check tells what it compared, its counts how much."""
    if stored["verdict"] not in ("pass", "diverged"):
        return []
    positions = int(stored.get("positions") or 0)
    cases = int(stored.get("cases") or 0)
    aspect = _inferred_aspect(stored, positions)
    against = _inferred_reference(stored, aspect)
    count = positions if aspect in BY_POSITION else cases
    return [Compared(what=str(aspect), against=str(against), count=max(count, 1))]


def _inferred_aspect(stored: Mapping[str, Any], positions: int) -> Aspect:
    if stored["check"] == "reply_is_right_at_each_stage" and positions:
        return Aspect.SCORES
    if stored["check"] in _ASPECT_OF_CHECK:
        return _ASPECT_OF_CHECK[stored["check"]]
    return _ASPECT_OF_SUITE.get(stored["suite"], Aspect.SCORES)


def _inferred_reference(stored: Mapping[str, Any], aspect: Aspect) -> Against:
    if stored["check"] == "scores_match_the_baseline":
        return Against.BASELINE
    if stored["model"].lower().startswith(("http://", "https://")) and not stored.get("reference"):
        return Against.ITSELF
    return Against.MODEL if aspect in BY_POSITION else Against.ORIGINAL


def inferred_cache(check: str) -> str | None:
    """The kind of cache that a result is about, which older results hold only in the name of their check."""
    name, _, variant = check.removesuffix("]").partition("[")
    return variant if name == "cache_equals_no_cache" else None


def inferred_part(check: str) -> str | None:
    """The part of a quantized model that a result judges, which older results hold only in the name of their check."""
    return _PART_OF_CHECK.get(check)
