"""One loaded ``Generator`` or ``Translator``, behind calls that take ids and are the same for both."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import ctranslate2
import numpy as np

from inferdiff.core.errors import Crash, NotRun, UsageError
from inferdiff.core.trace import Floats, Tokens
from inferdiff.engines.ctranslate2 import cublas
from inferdiff.engines.ctranslate2.refusals import refusable
from inferdiff.models.ctranslate2.folder import Ct2Folder, ids_of

GIVES_LOGITS = "return_logits_vocab" in ctranslate2.Translator.translate_batch.__doc__


class Runtime:
    def __init__(self, folder: Ct2Folder, device: str, compute_type: str, **more: Any) -> None:
        if not hasattr(ctranslate2.Translator, "compute_type"):
            raise NotRun("CTranslate2 before 3.18 does not say which compute type it runs")
        if more.get("flash_attention") and "flash_attention" not in ctranslate2.Translator.__init__.__doc__:
            raise NotRun(f"CTranslate2 {ctranslate2.__version__} has no flash attention")
        self.folder = folder
        self.ids = ids_of(folder.target)
        self.options: dict[str, Any] = {}
        """What a session has set for every call."""
        kind, _, index = device.partition(":")
        if kind == "cuda":
            cublas.load()  # a build may not need it, so only the engine's own refusal counts
        wanted = "int8_float32" if compute_type == "int8" else compute_type
        build = ctranslate2.Translator if folder.encoder_decoder else ctranslate2.Generator
        try:
            with refusable("Loading"):
                self.model = build(str(folder.path), kind, device_index=int(index or 0), compute_type=wanted, **more)
        except NotRun as refusal:
            if "do not support efficient" not in str(refusal):
                raise
            offered = ", ".join(sorted(ctranslate2.get_supported_compute_types(kind, int(index or 0))))
            raise NotRun(f"on this {kind}, CTranslate2 has only the compute types {offered}") from refusal
        except Crash as crash:
            raise UsageError(f"CTranslate2 cannot load {folder.path}. {crash.reason}") from crash
        if (self.model.device, self.model.compute_type) != (kind, wanted):
            raise NotRun(f"asked for {wanted} on {kind}, but got {self.model.compute_type} on {self.model.device}")
        self.path = f"{type(self.model).__name__} in {wanted}"
        if more.get("flash_attention"):
            self.path += " with flash attention"

    def decode(
        self, call: str, prompts: Sequence[Sequence[int]], prefix: Sequence[int], new_tokens: int, **options: Any
    ) -> list[Any]:
        """The engine's own results. ``options`` may set ``static_prompt`` and ``include_prompt_in_result``."""
        # Asked for scores, greedy search picks from a rounded log-softmax, in which logits that differ can be tied.
        options |= self.options | {"return_scores": not options.get("return_logits_vocab"), "return_end_token": True}
        if not self.folder.encoder_decoder:
            rows = [self.words([*prompt, *prefix]) for prompt in prompts]
            options.setdefault("include_prompt_in_result", False)
            forced = len(rows[0]) - 1 if options["include_prompt_in_result"] else 0
            with refusable(call):
                return list(self.model.generate_batch(rows, max_length=forced + new_tokens, **options))
        sources = self._sources(prompts)
        start = self.words(prefix)
        options |= {"max_decoding_length": len(prefix) + new_tokens, "min_decoding_length": 0, "max_input_length": 0}
        with refusable(call):
            return list(self.model.translate_batch(sources, [start] * len(sources) if start else None, **options))

    def logits(self, tokens: Sequence[int], count: int) -> Floats:
        """A generator's logits at the last ``count`` positions, from one pass without a cache."""
        with refusable(f"One pass over {len(tokens)} tokens"):
            output = self.model.forward_batch([list(tokens)])
        return array(output)[0, -count:, : len(self.folder.target)].copy()

    def logprobs(self, prompt: Tokens, outputs: Sequence[Tokens]) -> list[Floats]:
        """The log-probability of each token of each output, from one pass without a cache."""
        with refusable(f"Scoring after a prompt of {len(prompt)} tokens"):
            if self.folder.encoder_decoder:
                sources = self._sources([prompt] * len(outputs))
                targets = [self.words(output) for output in outputs]
                scored = self.model.score_batch(sources, targets, max_input_length=0)
                start = 0
            else:
                rows = [self.words((*prompt, *output)) for output in outputs]
                scored = self.model.score_batch(rows, max_input_length=0)
                start = len(prompt) - 1
        pairs = zip(scored, outputs, strict=True)
        return [np.array(scores.log_probs[start : start + len(output)]) for scores, output in pairs]

    def alternatives(self, prompt: Tokens, prefixes: Sequence[Tokens], count: int) -> list[dict[int, float]]:
        """A translator's likeliest tokens after each prefix, with their log-probabilities. There may be fewer."""
        count = min(count, len(self.folder.target))
        # return_alternatives feeds a prefix in one pass, and misplaces a position bias such as T5's in it. A search
        # feeds it token by token, which is right but slower.
        biased = any(name.endswith("/relative_attention_bias") for name in self.folder.variables)
        options: dict[str, Any] = {"beam_size": count} if biased else {"beam_size": 1, "return_alternatives": True}
        options |= {"num_hypotheses": count, "length_penalty": 0, "end_token": []}
        by_prefix = []
        for prefix in prefixes:
            [result] = self.decode("Listing alternatives", [prompt], prefix, 1, **options)
            ranked = zip(result.hypotheses, result.scores, strict=True)
            # Of entries that the vocabulary repeats, the best counts.
            by_prefix.append({self.ids[words[-1]]: score for words, score in reversed([*ranked])})
        return by_prefix

    def words(self, tokens: Sequence[int]) -> list[str]:
        return [self.folder.target[token] for token in tokens]

    def _sources(self, prompts: Sequence[Sequence[int]]) -> list[list[str]]:
        sources = [[self.folder.source[token] for token in prompt] for prompt in prompts]
        bos = self.folder.config.get("bos_token", "<s>")
        eos = self.folder.config.get("eos_token", "</s>")
        if any(source in ([bos], [eos], [bos, eos]) or source[:-1] == [eos] for source in sources):
            raise NotRun("CTranslate2 does not translate a source of special tokens alone")
        if "decoder_start_token" in self.folder.config and self.folder.config["decoder_start_token"] is None:
            raise NotRun("this model leaves the decoder's first token to the caller, and inferdiff does not know it")
        return sources


def array(view: Any) -> Floats:
    """A ``StorageView`` of any dtype and device, as float32 in numpy."""
    if view.dtype != ctranslate2.DataType.float32:
        view = view.to(ctranslate2.DataType.float32)
    return np.array(view if view.device == "cpu" else view.to_device(ctranslate2.Device.cpu))
