"""The adapter for CTranslate2: its ``generate_batch`` or ``translate_batch``, on the path that a check asks for."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import ctranslate2
import numpy as np

from inferdiff.core.errors import NotRun
from inferdiff.core.interfaces import Engine, EngineInfo, forced_pass
from inferdiff.core.trace import Beam, Decoding, Greedy, Tokens, Trace
from inferdiff.engines.ctranslate2 import refusals
from inferdiff.engines.ctranslate2.overflow import overflow_warning
from inferdiff.engines.ctranslate2.runtime import GIVES_LOGITS, Runtime, array
from inferdiff.engines.ctranslate2.session import CTranslate2Session
from inferdiff.engines.sessions import HasSessions, Session
from inferdiff.models.ctranslate2.folder import Ct2Folder, precision_of

_NO_BEAM = -1e8
"""Unused beams score -1e10, before the division by a power of the length."""


class CTranslate2Engine(HasSessions):
    def __init__(self, path: Path, device: str, dtype: str) -> None:
        self._folder = folder = Ct2Folder(path)
        self._device = device
        self._dtype = dtype
        self._precision = precision_of(dtype)
        self.plain = Runtime(folder, device, dtype)
        self._flash: Runtime | None = None
        self._ids = self.plain.ids
        eos = folder.token_id("eos")
        settings: dict[str, tuple[Any, ...]] = {"repetition_penalty": (1.0, 1.3)}
        attention_features = ["self-attention"]
        if folder.encoder_decoder:
            attention_features.append("cross-attention")
            reason = "the prompt goes to an encoder, which reads it whole"
            lacks = {"chunked_prefill": reason, "prefix_reuse": reason}
        else:
            settings["static_prompt"] = ([], [7, 8])
            lacks = {"one_beam": "a Generator always sends one beam to greedy search"}
        calls = ["generate", "search", "abandon", "fail"]
        if hasattr(self.plain.model, "unload_model"):
            calls.append("reset")
        self.info = EngineInfo(
            version=ctranslate2.__version__,
            vocabulary=len(folder.target),
            context=folder.context(),
            encoder_decoder=folder.encoder_decoder,
            end_tokens=() if eos is None else (eos,),
            source_vocabulary=len(folder.source),
            attention_features=tuple(attention_features),
            lacks=lacks,
            settings=settings,
            calls=tuple(calls),
            caveat=overflow_warning(device, dtype),
        )

    def new_session(self) -> Session:
        fresh = CTranslate2Engine(self._folder.path, self._device, self._dtype)
        return CTranslate2Session(cast(Engine, fresh), fresh.plain)

    def beam_divisor(self, length: int, settings: Beam) -> float:
        return float(length**settings.length_penalty)

    def generate(self, prompts: Sequence[Sequence[int]], settings: Greedy) -> list[Trace]:
        if not settings.chunk:
            return self._greedy(prompts, settings)
        # Its one way of feeding a prompt in parts, and its default: token by token, through the decoding loop.
        [trace] = self._greedy(prompts, replace(settings, chunk=1), include_prompt_in_result=True)
        return [replace(trace, path=f"{trace.path}, prompt fed token by token")]

    def reuse(self, shared: Sequence[int], endings: Sequence[Sequence[int]], settings: Greedy) -> list[Trace]:
        traces = [self._greedy([ending], settings, static_prompt=self.plain.words(shared))[0] for ending in endings]
        return [
            replace(trace, prompt=(*shared, *trace.prompt), path=f"{trace.path}, static prompt") for trace in traces
        ]

    def search(self, prompts: Sequence[Sequence[int]], settings: Beam) -> list[list[Trace]]:
        # It has no early_stopping. It stops once enough beams have ended or, without a length penalty, the best one.
        settings = replace(settings, early_stopping=True if settings.length_penalty else "top")
        options = {"beam_size": settings.width, "num_hypotheses": settings.width}
        # Without a prefix this bias does nothing, except that it keeps one beam out of greedy search.
        biased = {"prefix_bias_beta": 0.5} if settings.width == 1 and self.info.encoder_decoder else {}
        with self._running(settings) as runtime:
            results = self._decode(
                runtime, prompts, settings, length_penalty=settings.length_penalty, **options | biased
            )
        path = f"{runtime.path}, {'beam' if settings.width > 1 or biased else 'greedy'} search"
        searches: list[list[Trace]] = [[] for _ in prompts]
        for beams, prompt, result in zip(searches, prompts, results, strict=True):
            for tokens, score in zip(self._outputs(result), result.scores, strict=True):
                divisor = self.beam_divisor(max(len(tokens), 1), settings)
                if not score * divisor < _NO_BEAM:
                    trace = Trace(tuple(prompt), tokens, settings, self._precision, path=path)
                    beams.append(replace(trace, score=score, divisor=divisor))
        return searches

    def prefill(self, tokens: Sequence[int], scored: int, attention: str | None) -> Trace:
        prompt, targets, settings = forced_pass(tokens, scored, attention, self.info.encoder_decoder)
        with self._running(settings) as runtime:
            trace = Trace(prompt, targets, settings, self._precision, path=f"{runtime.path}, one pass")
            if not self.info.encoder_decoder:
                return replace(trace, logits=runtime.logits(tokens, len(targets)))
            [logprobs] = runtime.logprobs(prompt, [(*settings.prefix, *targets)])
        return replace(trace, logprobs=logprobs[-len(targets) :])

    def _greedy(self, prompts: Sequence[Sequence[int]], settings: Greedy, **options: Any) -> list[Trace]:
        steps: dict[int, list[float]] = defaultdict(list)

        def keep_logprob(step: Any) -> bool:
            steps[step.batch_id].append(step.log_prob)
            return False  # True would stop the decoding

        if GIVES_LOGITS:
            options["return_logits_vocab"] = True
        else:
            options["callback"] = keep_logprob
        with self._running(settings) as runtime:
            results = self._decode(runtime, prompts, settings, beam_size=1, **options)
        traces = []
        for row, (prompt, result) in enumerate(zip(prompts, results, strict=True)):
            given = len(settings.prefix) if self.info.encoder_decoder else 0
            if options.get("include_prompt_in_result"):
                given = len(prompt) + len(settings.prefix)
                if prompt[0] == self._folder.token_id("bos"):  # the result leaves out a leading BOS
                    given -= 1
            tokens = self._outputs(result)[0][given:]
            trace = Trace(tuple(prompt), tokens, settings, self._precision, path=runtime.path)
            if tokens and GIVES_LOGITS:
                rows = [array(view).reshape(-1)[: self.info.vocabulary] for view in result.logits[0][-len(tokens) :]]
                trace = replace(trace, logits=np.stack(rows))
            elif tokens:
                trace = replace(trace, logprobs=np.array(steps[row][-len(tokens) :]))
            traces.append(trace)
        return traces

    def _decode(self, runtime: Runtime, prompts: Sequence[Sequence[int]], settings: Decoding, **options: Any) -> Any:
        call = f"{settings} on a batch with prompt lengths {[len(prompt) for prompt in prompts]}"
        ends = list(settings.end_tokens)
        return runtime.decode(call, prompts, settings.prefix, settings.new_tokens, end_token=ends, **options)

    def _outputs(self, result: Any) -> list[Tokens]:
        if not self.info.encoder_decoder:
            return [tuple(sequence) for sequence in result.sequences_ids]
        return [tuple(self._ids.get(word, len(self._ids)) for word in words) for words in result.hypotheses]

    @contextlib.contextmanager
    def _running(self, settings: Decoding) -> Iterator[Runtime]:
        """Yields the runtime with the attention kernel that the settings ask for."""
        if settings.attention != "flash":
            yield self.plain
            return
        try:  # it raises wherever it cannot run the kernel: while loading, or at the first call
            self._flash = self._flash or Runtime(self._folder, self._device, self._dtype, flash_attention=True)
            yield self._flash
        except NotRun as refusal:
            if "flash" not in str(refusal).lower():
                raise
            raise refusals.of_flash_attention(refusal) from refusal
