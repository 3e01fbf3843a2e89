"""The caller's prompts and tokenizer, as token ids."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping
from typing import Any

from inferdiff.core.errors import UsageError
from inferdiff.core.trace import Tokens
from inferdiff.inputs.prompts import PromptEntry
from inferdiff.inputs.tokens import Inputs
from inferdiff.models.text import CheckpointText, Text

Given = list[PromptEntry | Tokens]

_FORMS = "a text, a list of token ids, or a list of chat messages with a role and a content"


class GivenText(CheckpointText):
    def __init__(self, tokenizer: Any) -> None:
        if not hasattr(tokenizer, "all_special_ids"):
            raise TypeError(f"tokenizer takes a tokenizer of transformers, not {type(tokenizer).__name__}.")
        self.tokenizer = copy.deepcopy(tokenizer)  # each call resets a tokenizer's padding and truncation
        self.control_tokens = tuple(tokenizer.all_special_tokens)
        self.control_ids = frozenset(tokenizer.all_special_ids)


def read(prompts: object) -> Given:
    """The caller's prompts, checked as far as that can be done without a model."""
    if isinstance(prompts, str):
        raise TypeError("prompts takes a list of prompts, not one string: write prompts=[text].")
    if isinstance(prompts, Mapping | bytes) or not isinstance(prompts, Iterable):
        raise TypeError(f"prompts takes a list, not {type(prompts).__name__}. Each prompt is {_FORMS}.")
    given = [_prompt(prompt, f"prompts[{index}]") for index, prompt in enumerate(prompts)]
    if not given:
        raise UsageError("prompts is empty, so nothing could be compared. Leave it out to use inferdiff's own.")
    return given


def encoded(given: Given, text: Text, inputs: Inputs, new_tokens: int) -> dict[Tokens, int]:
    """Each prompt with its index. A repeated one is no further evidence, so it comes once."""
    room = inputs.context - (0 if inputs.info.encoder_decoder else new_tokens)
    size = inputs.info.source_vocabulary or inputs.info.vocabulary
    indices: dict[Tokens, int] = {}
    for index, prompt in enumerate(given):
        if isinstance(prompt, PromptEntry):
            if not text.can_encode:
                raise UsageError(
                    f"{prompt.where} is text, and the reference has no tokenizer: pass tokenizer=, or ids."
                )
            prompt = tuple(inputs.encode(text, prompt))
        if outside := [token for token in prompt if not 0 <= token < size]:
            raise UsageError(f"prompts[{index}] holds the id {outside[0]}, but the model has the ids 0 to {size - 1}.")
        if len(prompt) > room:
            raise UsageError(
                f"prompts[{index}] is {len(prompt):,} tokens long. The model's context of {inputs.context:,} "
                f"leaves room for {max(room, 0):,} beside {new_tokens} new tokens."
            )
        indices.setdefault(prompt, index)
    return indices


def _prompt(value: Any, where: str) -> PromptEntry | Tokens:
    value = _plain(value)
    if isinstance(value, int | Mapping):
        raise TypeError(f"{where} is not a prompt, which is {_FORMS}. A single prompt goes into a list of its own.")
    if isinstance(value, str | list | tuple) and not value:
        raise UsageError(f"{where} is empty.")
    if isinstance(value, str):
        return PromptEntry.of(value, where)
    if isinstance(value, list | tuple):
        parts = [_plain(part) for part in value]
        if all(type(part) is int for part in parts):
            return tuple(parts)
        if all(map(_is_a_message, parts)):
            return PromptEntry.of([dict(message) for message in parts], where)
    raise TypeError(f"{where} is not a prompt, which is {_FORMS}.")


def _is_a_message(part: Any) -> bool:
    return isinstance(part, Mapping) and all(isinstance(part.get(name), str) for name in ("role", "content"))


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value
