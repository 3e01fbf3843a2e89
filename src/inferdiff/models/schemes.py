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
    gptq = re.fullmatch(r"gptq([2348])((?:-(?:g(?:16|32|64|128|256|0)|act|asym|v2))*)", name)
    if gptq:
        options = gptq[2].split("-")
        return Scheme(
            name,
            "gptq",
            bits=int(gptq[1]),
            group=_group(options),
            act_order="act" in options,
            symmetric="asym" not in options,
            true_zeros="v2" in options,
        )
    if re.fullmatch(r"awq4(-g(32|64|128))?", name):
        return Scheme(name, "awq", bits=4, group=_group(name.split("-")[1:]), symmetric=False)
    raise UsageError(f"{text!r} is no quantization that inferdiff makes. Use {_FORMS}.")


def _group(options: list[str]) -> int:
    """The ``Scheme.group`` that an option such as ``g32`` asks for. ``g0`` means whole rows."""
    for option in options:
        if option.startswith("g"):
            return int(option[1:]) or -1
    return 0


def split_name(model: str) -> tuple[str, Scheme | None]:
    base, separated, scheme = model.rpartition(SEPARATOR)
    return (base, parse_scheme(scheme)) if separated and base and not is_url(model) else (model, None)
