"""The calls of CTranslate2, as a script makes them. Scripts include the source of these functions."""

from __future__ import annotations

import atexit
import contextlib
import json
import shutil
import struct
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import ctranslate2
import numpy as np

from inferdiff.core.interfaces import forced_pass
from inferdiff.core.trace import Beam, Decoding, Greedy
from inferdiff.engines.ctranslate2 import cublas
from inferdiff.engines.ctranslate2.engine import _NO_BEAM
from inferdiff.engines.ctranslate2.runtime import GIVES_LOGITS, array
from inferdiff.engines.scripts import Answer, Beams
from inferdiff.engines.sessions import NEW_TOKENS

Prompts = Sequence[Sequence[int]]


def converted(checkpoint: str, quantization: str | None) -> str:
    atexit.register(shutil.rmtree, folder := tempfile.mkdtemp())
    ctranslate2.converters.TransformersConverter(checkpoint).convert(folder, quantization=quantization, force=True)
    return folder


class Model:
    def __init__(self, folder: str, vocabularies: list[str], translates: bool, device: str, **options: Any) -> None:
        if device != "cpu":
            cublas.load()
        self.engine = (ctranslate2.Translator if translates else ctranslate2.Generator)(folder, device, **options)
        self.source, self.target = (json.loads(Path(folder, name).read_bytes()) for name in vocabularies)
        self.translates = translates
        self.options: dict[str, Any] = {}

    def words(self, tokens: Sequence[int]) -> list[str]:
        return [self.target[token] for token in tokens]

    def outputs(self, prompts: Prompts, settings: Decoding, **options: Any) -> list[tuple[Any, list[list[int]]]]:
        """The engine's result for each prompt, and the ids of its sequences."""
        options |= self.options | {"end_token": list(settings.end_tokens), "return_end_token": True}
        if not self.translates:
            rows = [self.words([*prompt, *settings.prefix]) for prompt in prompts]
            forced = len(rows[0]) - 1 if options.setdefault("include_prompt_in_result", False) else 0
            results = self.engine.generate_batch(rows, max_length=forced + settings.new_tokens, **options)
            return [(each, each.sequences_ids) for each in results]
        sources, start = [[self.source[token] for token in prompt] for prompt in prompts], self.words(settings.prefix)
        options |= {"max_decoding_length": len(start) + settings.new_tokens, "min_decoding_length": 0}
        results = self.engine.translate_batch(
            sources, [start] * len(sources) if start else None, max_input_length=0, **options
        )
        return [
            (each, [[*map(self.target.index, words[len(start) :])] for words in each.hypotheses]) for each in results
        ]


def generate(model: Model, prompts: Prompts, settings: Greedy, **options: Any) -> list[Answer]:
    steps: list[Any] = []  # before 4.4, only a callback gets any scores
    options |= {"return_logits_vocab": True} if GIVES_LOGITS else {"return_scores": True, "callback": steps.append}
    if settings.chunk:  # this feeds the prompt token by token
        options["include_prompt_in_result"] = True
    answers: list[Answer] = []
    for row, (result, [tokens]) in enumerate(model.outputs(prompts, settings, beam_size=1, **options)):
        if settings.chunk:  # the result has the prompt, but for a leading BOS
            given = [*prompts[row], *settings.prefix]
            tokens = tokens[len(given) - (tokens[: len(given)] != given) :]
        if GIVES_LOGITS and tokens:
            scores = [array(view).ravel()[: len(model.target)] for view in result.logits[0]]
        else:
            scores = [step.log_prob for step in steps if step.batch_id == row]
        answers.append((tokens, np.array(scores[-len(tokens) :])))
    return answers


def reuse(model: Model, shared: Sequence[int], endings: Prompts, settings: Greedy) -> list[Answer]:
    return [generate(model, [ending], settings, static_prompt=model.words(shared))[0] for ending in endings]


def search(model: Model, prompts: Prompts, settings: Beam) -> list[Beams]:
    options = {"beam_size": settings.width, "num_hypotheses": settings.width, "length_penalty": settings.length_penalty}
    if settings.width == 1 and model.translates:  # without a prefix, this only keeps one beam out of greedy search
        options["prefix_bias_beta"] = 0.5
    found: list[Beams] = []
    for result, sequences in model.outputs(prompts, settings, return_scores=True, **options):
        beams = zip(sequences, result.scores, strict=True)
        found.append(
            [(ids, None, score) for ids, score in beams if not score * len(ids) ** settings.length_penalty < _NO_BEAM]
        )
    return found


def prefill(model: Model, tokens: Sequence[int], scored: int, attention: str | None) -> list[Answer]:
    prompt, targets, settings = forced_pass(tokens, scored, attention, model.translates)
    if not model.translates:
        return [(targets, array(model.engine.forward_batch([list(tokens)]))[0, -len(targets) :, : len(model.target)])]
    source, target = [model.source[token] for token in prompt], model.words([*settings.prefix, *targets])
    [result] = model.engine.score_batch([source], [target], max_input_length=0)
    return [(targets, result.log_probs[len(settings.prefix) : len(target)])]


def change(model: Model, name: str, value: Any) -> None:
    model.options[name] = model.words(value) if name == "static_prompt" else value


def abandon(model: Model, prompt: Sequence[int]) -> None:
    length = {"max_decoding_length" if model.translates else "max_length": 4 * NEW_TOKENS}
    stream = model.engine.generate_tokens([model.source[token] for token in prompt], **length)
    next(stream, None)
    stream.close()


def fail(model: Model, prompt: Sequence[int]) -> None:
    with contextlib.suppress(ValueError, RuntimeError):
        model.outputs([prompt], Greedy(NEW_TOKENS), beam_size=0)


def reset(model: Model) -> None:
    model.options.clear()
    model.engine.unload_model()
    model.engine.load_model()


def fields(folder: str) -> dict[str, Any]:
    """The config, and the scalars in ``model.bin``."""
    stated: dict[str, Any] = json.loads(Path(folder, "config.json").read_bytes())
    with Path(folder, "model.bin").open("rb") as file:

        def read(layout: str) -> tuple[Any, ...]:
            return struct.unpack(f"<{layout}", file.read(struct.calcsize(f"<{layout}")))

        read(f"{read('IH')[1]}s")  # the format's version, and the name of the model's specification
        for _ in range(read("II")[1]):
            name, shape = read(f"{read('H')[0]}s")[0][:-1].decode(), read(f"{read('B')[0]}I")
            kind, size = read("BI")
            if shape:
                file.seek(size, 1)
            else:
                stated[name] = np.frombuffer(file.read(size), ["<f4", "i1", "<i2", "<i4", "<f2", "<u2"][kind]).item()
    return stated
