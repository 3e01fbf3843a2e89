"""The calls of llama-cpp-python, as a script makes them. Scripts include the source of these functions."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import gguf
import llama_cpp
import numpy as np
from llama_cpp.llama_speculative import LlamaPromptLookupDecoding

from inferdiff.core.interfaces import forced_pass
from inferdiff.core.trace import Greedy
from inferdiff.engines.llamacpp.engine import _CACHES
from inferdiff.engines.llamacpp.session import BATCH, CONTEXT
from inferdiff.engines.scripts import Answer

Prompts = Sequence[Sequence[int]]


def load(path: str, cache: str, drafts: int, options: dict[str, Any]) -> Any:
    llama = llama_cpp.Llama(path, type_k=_CACHES[cache][0], type_v=_CACHES[cache][0], verbose=False, **options)
    if drafts:
        llama.draft_model = LlamaPromptLookupDecoding(num_pred_tokens=drafts)
    return llama


def generate(llama: Any, prompts: Prompts, settings: Greedy) -> list[Answer]:
    return [_greedy(llama, [*prompt, *settings.prefix], settings) for prompt in prompts]


def reuse(llama: Any, shared: Sequence[int], endings: Prompts, settings: Greedy) -> list[Answer]:
    return generate(llama, [[*shared, *ending] for ending in endings], settings)


def converse(llama: Any, turns: Prompts, settings: Greedy) -> list[Answer]:
    given = [*turns[0], *settings.prefix]
    answers = [_greedy(llama, given, settings)]
    for turn in turns[1:]:
        given = [*given, *answers[-1][0], *turn]
        answers.append(_greedy(llama, given, settings))
    return answers


def prefill(llama: Any, tokens: Sequence[int], scored: int, attention: str | None) -> list[Answer]:
    _, targets, _ = forced_pass(tokens, scored, attention, encoder_decoder=False)
    llama.eval(tokens)
    return [(targets, llama.scores[len(tokens) - len(targets) : len(tokens)])]


def _greedy(llama: Any, given: list[int], settings: Greedy) -> Answer:
    tokens: list[int] = []
    rows = []
    for token in llama.generate(given, temp=0.0, repeat_penalty=getattr(llama, "repeat_penalty", 1.0)):
        last = llama_cpp.llama_get_logits_ith(llama.ctx, -1)[: llama.n_vocab()] if not settings.draft else None
        rows.append(np.array(last or llama.scores[len(given) + len(tokens) - 1]))
        tokens.append(int(token))
        if len(tokens) == settings.new_tokens or token in settings.end_tokens:
            break
    return tokens, np.stack(rows)


def change(llama: Any, name: str, value: Any) -> None:
    setattr(llama, name, value)


def abandon(llama: Any, prompt: list[int]) -> None:
    vars(llama).setdefault("unfinished", []).append(stream := llama.generate(prompt, temp=0.0))
    next(stream), next(stream)


def fail(llama: Any, prompt: list[int]) -> None:
    """A prompt past the context, which fails with the cache half filled."""
    llama.n_batch, before = BATCH, llama.n_batch
    with contextlib.suppress(RuntimeError, ValueError):
        next(llama.generate(prompt * (CONTEXT // len(prompt) + 1), temp=0.0))
    llama.n_batch = before


def reset(llama: Any) -> None:
    llama.reset()
    llama.n_batch, llama.repeat_penalty = BATCH, 1.0


def fields(path: str) -> dict[str, Any]:
    return {key: field.contents() for key, field in gguf.GGUFReader(path).fields.items() if len(field.types) == 1}
