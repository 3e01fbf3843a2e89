"""What a model's own files say about a conversation: its template, its tokens, where a reply ends, how to sample."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

from inferdiff.core.errors import NotApplicable, NotRun, first_line
from inferdiff.core.sampler import CUTS, Sampler
from inferdiff.core.trace import Tokens

BROKEN = "\ufffd"
"""What a token decodes to if it is only a part of a character."""
_NOT_MODELLED = {
    "typical_p": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "top_h": None,
    "sequence_bias": None,
    "encoder_repetition_penalty": 1,
    "encoder_no_repeat_ngram_size": 0,
    "guidance_scale": 1,
    "exponential_decay_length_penalty": None,
    "watermarking_config": None,
    "stop_strings": None,
}
"""Generation settings that the judge has no model of, each with the value at which it does nothing."""


class ChatSpec:
    def __init__(
        self,
        tokenizer: Any,
        generation: Mapping[str, Any],
        exact: Callable[[str], Sequence[int]] | None = None,
    ) -> None:
        """``tokenizer`` is one of transformers. ``exact`` is the model's own, where that may split text otherwise."""
        self._tokenizer = tokenizer
        self._exact = exact
        self.generation = generation
        self.is_exact = exact is not None
        self.has_template = bool(tokenizer.chat_template)
        self.tells_the_date = "strftime_now" in str(tokenizer.chat_template)
        self.bos: str = tokenizer.bos_token or ""
        added = tokenizer.added_tokens_decoder
        self.control = frozenset(tokenizer.all_special_ids) | {token for token in added if added[token].special}
        ends = generation.get("eos_token_id")
        listed = (*(ends if isinstance(ends, list) else [ends]), tokenizer.eos_token_id)
        self.end_tokens: Tokens = tuple(dict.fromkeys(token for token in listed if token is not None))

    def render(self, messages: Sequence[Any], tools: Sequence[Any] | None = None, *, opened: bool = True) -> str:
        """A conversation as the chat template writes it. ``opened`` ends it where the assistant's reply starts."""
        if not self.has_template:
            raise NotApplicable("the model has no chat template")
        try:
            apply = self._tokenizer.apply_chat_template
            return str(apply(list(messages), tools=tools, add_generation_prompt=opened, tokenize=False))
        except Exception as error:
            raise NotRun(f"the model's chat template refuses this conversation ({first_line(error)})") from error

    def encode(self, text: str) -> list[int]:
        """The ids of a text, without special tokens around it."""
        return list(self._exact(text) if self._exact else self._tokenizer(text, add_special_tokens=False)["input_ids"])

    @cached_property
    def opening(self) -> list[int]:
        """What the tokenizer puts before a plain prompt."""
        return [token for token in self._tokenizer("a")["input_ids"][:1] if token in self.control]

    @cached_property
    def adds_a_first_space(self) -> bool:
        """Whether the tokenizer puts a space before a text. Then it takes one from the start of whatever it decodes."""
        return self.decode(self.encode("a")) != "a"

    def decode(self, tokens: Sequence[int], *, control: bool = True) -> str:
        """The text of tokens as they read after others, so that a first space stays."""
        kept = [token for token in tokens if control or token not in self.control]
        return self._decoded([kept])[0]

    def _decoded(self, sequences: Sequence[Sequence[int]]) -> list[str]:
        anchor = self._tokenizer("a", add_special_tokens=False)["input_ids"]
        anchored = [[*anchor, *tokens] for tokens in sequences]
        start, *texts = self._tokenizer.batch_decode([anchor, *anchored], clean_up_tokenization_spaces=False)
        return [text.removeprefix(start) for text in texts]

    @cached_property
    def texts(self) -> list[str]:
        """The text of each token, by its id."""
        return self._decoded([[token] for token in range(len(self._tokenizer))])

    @cached_property
    def by_text(self) -> dict[str, int]:
        """The tokens that their text names without doubt. A vocabulary's spare byte yields to a token of its text."""
        pieces = self._tokenizer.convert_ids_to_tokens(range(len(self.texts)))
        named = defaultdict(list)
        for token, text in enumerate(self.texts):
            named[text].append(token)
        for tokens in named.values():
            tokens[:] = [token for token in tokens if not str(pieces[token]).startswith("<0x")] or tokens
        return {text: tokens[0] for text, tokens in named.items() if len(tokens) == 1 and text and BROKEN not in text}

    @cached_property
    def unnamed(self) -> Tokens:
        """The tokens that ``by_text`` lacks. Nearly all are parts of characters."""
        return tuple(sorted(set(range(len(self.texts))) - set(self.by_text.values())))


def stated_settings(generation: Mapping[str, Any]) -> dict[str, Any]:
    """The settings of a ``Sampler`` that a generation_config.json states. Without do_sample it states no cuts."""
    if other := [name for name, usual in _NOT_MODELLED.items() if generation.get(name) not in (None, usual)]:
        raise NotRun(f"inferdiff does not model {other[0]}, which the model's generation settings have")
    names = [field.name for field in dataclasses.fields(Sampler)]
    if not generation.get("do_sample"):
        names = [name for name in names if name not in CUTS]
    stated = {name: _tupled(generation[name]) for name in names if generation.get(name) is not None}
    if isinstance(stated.get("forced_eos_token_id"), int):
        stated["forced_eos_token_id"] = (stated["forced_eos_token_id"],)
    return stated


def _tupled(value: Any) -> Any:
    return tuple(map(_tupled, value)) if isinstance(value, list) else value
