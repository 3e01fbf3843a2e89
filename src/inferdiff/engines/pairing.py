"""Pair a model with an engine: find the dtypes that run, and the capabilities that decide which checks apply."""

from __future__ import annotations

import re
from dataclasses import dataclass

from inferdiff.core.options import Options
from inferdiff.engines.capabilities import FOLDER_TOKENIZER, capabilities
from inferdiff.engines.mixins import HasTorchModules, RunsElsewhere, RunsLocally
from inferdiff.engines.plugin import EnginePlugin, Support
from inferdiff.models.kinds import Name
from inferdiff.models.schemes import split_name

_TOKENIZING = capabilities(f"tokenizer auto_tokenizer {FOLDER_TOKENIZER}")
_WITH_A_STAND_IN_TOKENIZER = re.compile(r"tiny:(?!(bpe|chat)\b)")


@dataclass(frozen=True)
class Pairing:
    """A model in an engine."""

    model: str
    plugin: EnginePlugin
    dtypes: tuple[str, ...]
    offers: frozenset[str]
    quantized: tuple[str, ...]
    """The dtypes in which it is a quantized model."""

    @property
    def engine(self) -> str:
        return self.plugin.name


def pair(plugin: EnginePlugin, model: str, options: Options) -> Pairing:
    if isinstance(plugin, RunsElsewhere):
        model = plugin.full_name(model, options)
        plugin = plugin.for_model(model, options)
        support = plugin.support_for(model, options)
        return Pairing(model, plugin, support.dtypes, support.offers, support.quantized)
    assert isinstance(plugin, RunsLocally)
    support = plugin.support_for(model, options)
    dtypes = tuple(dtype for dtype in support.dtypes if not options.dtypes or dtype in options.dtypes)
    offers = _offers_of_the_model(plugin, model, support, options) | _offers_of_the_inputs(options)
    return Pairing(model, plugin, dtypes, offers, support.quantized)


def _offers_of_the_model(plugin: RunsLocally, model: str, support: Support, options: Options) -> frozenset[str]:
    """The engine's capabilities, with those that follow from the model's files and from its reference."""
    offers = support.offers | {"quantized", "requests"}
    if options.reference is not None:
        if "tokenizer" not in offers:
            offers |= plugin.folder_offers(Name(model))
        if plugin.compares_tensors:
            offers |= {"own_weights"}
        if options.lora and not support.quantized:  # the candidate is to hold the adapter in its weights
            offers -= {"lora"}
            offers |= {"merged"}
    _, scheme = split_name(model)
    if isinstance(plugin, HasTorchModules) and not model.startswith("tiny:") and not scheme:
        offers |= {"ties"}
    if any(_WITH_A_STAND_IN_TOKENIZER.match(name) for name in (model, options.reference or "")):
        offers -= _TOKENIZING
    return offers


def _offers_of_the_inputs(options: Options) -> set[str]:
    """A replayed finding brings its own texts."""
    replays = options.replay is not None
    offers = set()
    if options.prompts or options.texts or replays:
        offers.add("own_texts")
    if options.parallel or replays:
        offers.add("parallel_text")
    return offers
