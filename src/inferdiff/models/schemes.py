"""The quantizations that inferdiff can make of a model, which it names ``MODEL::SCHEME``."""

from __future__ import annotations

import re
from dataclasses import dataclass

from inferdiff.core.errors import UsageError
from inferdiff.models.urls import is_url

SEPARATOR = "::"
DEFAULT_SCHEMES = ("gptq4", "q8_0", "q4_0", "int8")
_FORMS = "gptq4, gptq8 or gptq3 with any of -g32, -act, -asym and -v2, or awq4"


@dataclass(frozen=True)
class Scheme:
    name: str
    method: str
    bits: int = 0
    group: int = 0
    """Zero stands for the largest usual size that fits the model, and -1 for whole rows."""
    act_order: bool = False
    symmetric: bool = True
    true_zeros: bool = False
    """GPTQ's second format. The first stores each zero point minus one."""


def parse_scheme(text: str) -> Scheme:
    name = text.lower()
    if not name.startswith(("gptq", "awq")):  # the registry knows which engine makes it, if any does
        return Scheme(name, name)
    match = re.fullmatch(r"gptq([2348])((?:-(?:g(?:16|32|64|128|256|0)|act|asym|v2))*)|awq(4)(-g(?:32|64|128))?", name)
    if not match:
        raise UsageError(f"{text!r} is no quantization that inferdiff makes. Use {_FORMS}.")
    parts = (match[2] or match[4] or "").split("-")
    group = next((int(part[1:]) or -1 for part in parts if part.startswith("g")), 0)
    if match[3]:
        return Scheme(name, "awq", 4, group, symmetric=False)
    return Scheme(name, "gptq", int(match[1]), group, "act" in parts, "asym" not in parts, "v2" in parts)


def split_name(model: str) -> tuple[str, Scheme | None]:
    base, separated, scheme = model.rpartition(SEPARATOR)
    return (base, parse_scheme(scheme)) if separated and base and not is_url(model) else (model, None)
