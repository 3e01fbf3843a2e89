"""Whether a run needs torch and transformers. One that only asks servers runs where they are not installed."""

from __future__ import annotations

import importlib

from inferdiff.core.options import AGAINST_MODEL, Options
from inferdiff.engines.mixins import HasNoFiles
from inferdiff.engines.registry import LAUNCHES, owner_of
from inferdiff.importing import explaining_what_is_missing


def loads_a_model(options: Options) -> bool:
    """Whether inferdiff itself reads a model, as a candidate or as the reference, or the weights of an adapter."""
    if options.command and not options.lora:
        return LAUNCHES.completed(options).against == AGAINST_MODEL
    names = [*options.models, *filter(None, [options.reference])]
    return bool(options.lora) or not all(isinstance(owner_of(name), HasNoFiles) for name in names)


def import_model_libraries() -> None:
    """Import what every run that loads a model needs. Raises ``UsageError`` if some of it is not installed."""
    with explaining_what_is_missing():
        for module in ("torch", "inferdiff.models.files", "inferdiff.reference.truth"):
            importlib.import_module(module)
