"""The adapter for ONNX Runtime GenAI: its ``Generator``, without the folder's own search settings."""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime_genai as genai

from inferdiff.core.errors import NotRun, UsageError, first_line
from inferdiff.core.failures import engine_call
from inferdiff.core.interfaces import EngineInfo, forced_pass
from inferdiff.core.trace import Greedy, Precision, Trace

_PLAIN = {"do_sample": False, "num_beams": 1, "repetition_penalty": 1.0, "min_length": 0, "no_repeat_ngram_size": 0}


class OnnxEngine:
    def __init__(self, folder: Path, device: str, precision: Precision) -> None:
        genai.disable_telemetry_events()
        stated = json.loads((folder / "genai_config.json").read_bytes())["model"]
        try:
            config = genai.Config(str(folder))
            if threads := int(os.environ.get("OMP_NUM_THREADS", "").partition(",")[0] or 0):
                options = {"session_options": {"intra_op_num_threads": threads}}
                config.overlay(json.dumps({"model": {"decoder": options}}))
            self._model = genai.Model(config)
        except RuntimeError as error:
            raise UsageError(f"ONNX Runtime GenAI cannot load {folder}: {first_line(error)}") from error
        built_for = self._model.device_type.lower()
        if built_for != device.partition(":")[0]:
            raise NotRun(f"this model is built for {built_for}, and runs only there")
        self._precision = precision
        ends = stated["eos_token_id"]
        self.info = EngineInfo(
            version=genai.__version__,
            vocabulary=stated["vocab_size"],
            context=stated["context_length"],
            encoder_decoder=False,
            end_tokens=tuple(ends) if isinstance(ends, list) else (ends,),
            attention_features=("self-attention",),
        )

    def generate(self, prompts: Sequence[Sequence[int]], settings: Greedy) -> list[Trace]:
        [prompt] = prompts
        return [self._greedy(self._generator(settings, len(prompt)), prompt, settings)]

    def converse(self, turns: Sequence[Sequence[int]], settings: Greedy) -> list[Trace]:
        generator = self._generator(settings, sum(len(turn) + settings.new_tokens for turn in turns))
        traces = [self._greedy(generator, turns[0], settings)]
        for turn in turns[1:]:
            settings = replace(settings, prefix=(*settings.prefix, *traces[-1].tokens, *turn))
            traces.append(self._greedy(generator, turns[0], settings))
        return traces

    def reuse(self, shared: Sequence[int], endings: Sequence[Sequence[int]], settings: Greedy) -> list[Trace]:
        generator = self._generator(settings, len(shared) + max(map(len, endings)))
        traces: list[Trace] = []
        for ending in endings:
            if traces:
                with engine_call("Rewinding"):
                    generator.rewind_to(len(shared))
            traces.append(self._greedy(generator, (*shared, *ending), settings))
        return [replace(trace, path=f"{trace.path}, rewound") for trace in traces]

    def prefill(self, tokens: Sequence[int], scored: int, attention: str | None) -> Trace:
        prompt, targets, settings = forced_pass(tokens, scored, attention, encoder_decoder=False)
        generator = self._generator(Greedy(0), len(tokens))
        with engine_call(f"One pass over {len(tokens)} tokens"):
            generator.append_tokens(np.array(tokens, np.int32))
            logits = generator.get_output("logits")[0]
        if len(logits) < len(targets):
            raise NotRun("this model was built to give only the logits of the last token")
        return Trace(prompt, targets, settings, self._precision, logits=logits[-len(targets) :].astype(np.float32))

    def _generator(self, settings: Greedy, given: int) -> Any:
        """A generator for ``given`` tokens and the output. A static cache is one buffer for past and present."""
        length = min(given + len(settings.prefix) + settings.new_tokens + 1, self.info.context or 0)
        cache = {"past_present_share_buffer": settings.cache == "static"} if settings.cache else {}
        with engine_call("Making a generator"):
            parameters = genai.GeneratorParams(self._model)
            parameters.set_search_options(max_length=length, **_PLAIN, **cache)
            return genai.Generator(self._model, parameters)

    def _greedy(self, generator: Any, prompt: Sequence[int], settings: Greedy) -> Trace:
        """Decode greedily, feeding only what the generator has not seen yet."""
        given = [*prompt, *settings.prefix]
        chunk = settings.chunk or len(given)
        rows = []
        tokens: list[int] = []
        with engine_call(f"{settings} on a prompt of {len(prompt)} tokens"):
            while len(tokens) < settings.new_tokens and not {*tokens[-1:]} & {*settings.end_tokens}:
                # Its own end token ends the search and is not kept. Appending that goes on.
                unseen = [*given, *tokens][generator.token_count() :]
                for start in range(0, len(unseen), chunk):
                    generator.append_tokens(np.array(unseen[start : start + chunk], np.int32))
                rows.append(generator.get_logits()[0, -1].astype(np.float32))
                generator.generate_next_token()
                tokens.append(int(generator.get_next_tokens()[0]))
        path = f"{settings.cache or 'default'} cache"
        if settings.chunk:
            path += ", prefill in chunks"
        return Trace(tuple(prompt), tuple(tokens), settings, self._precision, logits=np.stack(rows), path=path)
