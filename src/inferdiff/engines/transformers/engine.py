"""The adapter for transformers: its own ``generate``, on the path that a check asks for."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import GenerationConfig, GenerationMixin

from inferdiff.core.errors import NotApplicable, NotRun
from inferdiff.core.failures import within_memory
from inferdiff.core.interfaces import forced_pass
from inferdiff.core.sampler import Drawn, Sampler, StopStrings
from inferdiff.core.trace import Beam, Constraint, Decoding, Floats, Greedy, Masked, Precision, Tokens, Trace
from inferdiff.engines.sessions import HasSessions, Session
from inferdiff.engines.transformers import calls, compiling, forms, hub_kernels, kernels, lora, releases, sampling
from inferdiff.engines.transformers.constraining import Constrainer
from inferdiff.engines.transformers.failures import engine_call, require_device
from inferdiff.engines.transformers.loading import decoder_start, describe, isolated, load
from inferdiff.engines.transformers.passes import Passes
from inferdiff.engines.transformers.session import TransformersSession

_NO_BEAM = -1e6
"""transformers fills unused beams with scores near -1e9, and then divides them by a power of the length."""


class TransformersEngine(HasSessions):
    forgets = True
    """Whether what a call leaves on the model is dropped. A session keeps it."""

    def __init__(self, folder: Path, device: str, dtype: str) -> None:
        self._adopt(load(folder, device, dtype), dtype)

    def _adopt(self, model: Any, dtype: str) -> None:
        """Become the engine of a loaded model. Subclasses load theirs in other ways."""
        self.model = model
        settings: dict[str, tuple[Any, ...]] = {"repetition_penalty": (1.0, 1.3)}
        if getattr(model, "_can_compile_fullgraph", False):  # the one cache that a model keeps for its next call
            settings["cache_implementation"] = (None, "static")
        self.info = replace(describe(model), settings=settings, calls=("generate", "search", "abandon", "fail"))
        if model.device.type != "cpu" and hub_kernels.replaceable_layers(model):
            # The checks of kernels apply to a recurrent model too, in their variant for hub kernels.
            lacks = {name: reason for name, reason in self.info.lacks.items() if name != "attention"}
            self.info = replace(self.info, lacks=lacks)
        self.precision = Precision.plain(dtype)
        pad = self.model.generation_config.pad_token_id
        self._pad: int = pad if isinstance(pad, int) and 0 <= pad < self.info.vocabulary else 0
        self._own_settings = model.generation_config
        self._tokenizer = functools.cache(sampling.tokenizer_in)
        # Forget the checkpoint's own settings: penalties, forced tokens, minimum lengths, sampling.
        self.model.generation_config = GenerationConfig(
            pad_token_id=self._pad, decoder_start_token_id=decoder_start(model), **releases.required_settings(model)
        )

    def beam_divisor(self, length: int, settings: Beam) -> float:
        return float(length**settings.length_penalty)

    @within_memory("the device")
    def new_session(self) -> Session:
        return TransformersSession(self)

    def generate_constrained(
        self,
        tokenizer: Path,
        compiles: bool,
        prompts: Sequence[str],
        constraint: Constraint | None,
        new_tokens: int,
        no_pad: bool,
        spare: bool,
    ) -> list[Masked]:
        with self._call(Passes(self.model), Decoding(0)):
            constrainer = Constrainer(self.model, tokenizer, compiles=compiles)
            return constrainer.generate(prompts, constraint, new_tokens, no_pad=no_pad, spare=spare)

    def first_banned(
        self, tokenizer: Path, compiles: bool, constraint: Constraint, outputs: Sequence[Tokens]
    ) -> list[int | None]:
        with self._call(Passes(self.model), Decoding(0)):
            return Constrainer(self.model, tokenizer, compiles=compiles).first_banned(constraint, outputs)

    def generate(self, prompts: Sequence[Sequence[int]], settings: Greedy, **more: Any) -> list[Trace]:
        passes = Passes(self.model, rewinds=settings.draft is not None)
        with self._call(passes, settings) as path:
            traces, _ = self._greedy(prompts, settings, passes, **more)
        return [self._proven(trace, path) for trace in traces]

    def sample(
        self, prompts: Sequence[Sequence[int]], settings: Greedy, sampler: Sampler, seed: int, choices: int
    ) -> list[Drawn]:
        sequences = self._pick(prompts, settings, sampler, seed=seed, choices=choices)
        return [replace(sequence, processed=None) for sequence in sequences]  # they are large, and no check reads them

    def generate_with_options(
        self, prompts: Sequence[Sequence[int]], settings: Greedy, options: Sampler | None, stop: StopStrings | None
    ) -> list[Drawn]:
        return self._pick(prompts, settings, options, stop=stop)

    def search_with_options(
        self, prompts: Sequence[Sequence[int]], settings: Beam, options: Sampler | None, stop: StopStrings | None
    ) -> list[Drawn]:
        return self._pick(prompts, settings, options, stop=stop)

    def _pick(
        self,
        prompts: Sequence[Sequence[int]],
        settings: Decoding,
        sampler: Sampler | None,
        *,
        seed: int = 0,
        choices: int = 1,
        stop: StopStrings | None = None,
    ) -> list[Drawn]:
        """Decode under a sampler. Without one, the checkpoint's own penalties and bans apply, but not its sampling."""
        own = None if sampler else copy.deepcopy(self._own_settings)
        more: dict[str, Any] = {"output_logits": True, "output_scores": True, "pad_token_id": self._pad}
        if own and not isinstance(settings, Beam):
            more["num_beams"] = 1
        if not isinstance(settings, Beam):
            more["num_return_sequences"] = choices
        if sampler:
            more |= sampling.arguments(sampler)
        if stop:
            more |= sampling.stopping_at(stop.strings, self._tokenizer(stop.tokenizer))
        passes = Passes(self.model, rewinds=getattr(settings, "draft", None) is not None)
        with self._call(passes, settings), sampling.seeded(self.model, seed, own):
            output, start, _ = self._generate(prompts, settings, **more)
        proof = calls.prove(settings, output, passes.seen, start)
        return sampling.drawn_in(self.model, output, start, prompts, settings, proof)

    @within_memory("the device")
    def in_form(self, form: str, prompts: Sequence[Sequence[int]], settings: Greedy) -> list[Trace]:
        require_device()
        with isolated(self.model):
            return forms.FORMS[form](self.model, prompts, settings, self.precision)

    @within_memory("the device")
    def with_lora(
        self, folder: Path, prompts: Sequence[Sequence[int]], adapted: Sequence[bool], settings: Greedy
    ) -> list[Trace]:
        return lora.generate(self.model, folder, prompts, adapted, settings, self.precision.weights)

    def converse(self, turns: Sequence[Sequence[int]], settings: Greedy) -> list[Trace]:
        passes = Passes(self.model)
        with self._call(passes, settings) as path:
            traces, cache = self._greedy(turns[:1], settings, passes)
            for turn in turns[1:]:
                if cache is None:
                    raise NotRun("the engine returns no cache to continue from")
                kept = releases.cache_argument(self.model, cache)
                if not all(releases.takes(self.model, name) for name in kept):
                    raise NotApplicable("the model takes no cache to continue from")
                before = len(passes.seen)
                settings = replace(settings, prefix=(*settings.prefix, *traces[-1].tokens, *turn))
                replies, cache = self._greedy(turns[:1], settings, passes, **kept)
                if passes.seen[before].length > len(turn) + 1:
                    raise NotRun("the engine fed the whole conversation again instead of continuing from its cache")
                traces += replies
        return [self._proven(trace, path) for trace in traces]

    def search(self, prompts: Sequence[Sequence[int]], settings: Beam) -> list[list[Trace]]:
        if settings.width == 1 and "one_beam" in self.info.lacks:
            greedy = Greedy(
                settings.new_tokens, settings.end_tokens, settings.prefix, settings.attention, settings.cache
            )
            return [[self._as_beam(trace, settings)] for trace in self.generate(prompts, greedy)]
        passes = Passes(self.model)
        # `generate` sends one beam to greedy search, which would compare greedy search with itself.
        real_beam_code = {"custom_generate": GenerationMixin._beam_search} if settings.width == 1 else {}
        with self._call(passes, settings) as path:
            output, start, paddings = self._generate(prompts, settings, **real_beam_code)
        if getattr(output, "beam_indices", None) is None:
            raise NotRun("the engine did not run its beam search")
        proof = calls.prove(settings, output, passes.seen, start)
        scores = [step.cpu().numpy() for step in output.scores]
        beams: list[list[Trace]] = [[] for _ in prompts]
        for index, (sequence, origins) in enumerate(zip(output.sequences, output.beam_indices, strict=True)):
            rows = [row for row in origins.tolist() if row >= 0]
            score = float(output.sequences_scores[index])
            divisor = self.beam_divisor(max(len(rows), 1), settings)
            if not rows or score * max(divisor, 1.0) < _NO_BEAM:
                continue
            prompt_index = index // settings.width
            tokens = tuple(sequence[start : start + len(rows)].tolist())
            steps = np.stack([scores[step][row] for step, row in enumerate(rows)])
            trace = Trace(
                tuple(prompts[prompt_index]),
                tokens,
                settings,
                self._precision(settings),
                logits=None if settings.allowed else steps,  # the restriction has masked the rest
                logprobs=steps[np.arange(len(tokens)), tokens],
                score=score,
                divisor=divisor,
                routes=passes.routes(rows, paddings[prompt_index], start - paddings[prompt_index] + len(tokens) - 1),
                path=proof,
            )
            beams[prompt_index].append(self._proven(trace, path))
        return beams

    def _as_beam(self, trace: Trace, settings: Beam) -> Trace:
        """A greedy output, scored as the one beam of a search."""
        logprobs = torch.tensor(trace.logits).log_softmax(-1)[range(len(trace.tokens)), trace.tokens]
        divisor = self.beam_divisor(len(trace.tokens), settings)
        return replace(trace, settings=settings, score=float(logprobs.sum()) / divisor, divisor=divisor)

    def prefill(self, tokens: Sequence[int], scored: int, attention: str | None) -> Trace:
        prompt, targets, settings = forced_pass(tokens, scored, attention, self.info.encoder_decoder)
        passes = Passes(self.model)
        with self._call(passes, settings) as path:
            inputs, _ = calls.inputs(self.model, [prompt], (*settings.prefix, *targets[:-1]), self._pad)
            with engine_call(f"One pass over {len(tokens)} tokens"):
                logits = self.model(**inputs, use_cache=False, **calls.last_logits(self.model, len(targets))).logits
        scores = _array(logits[0, -len(targets) :])
        routes = passes.routes([0], 0, len(tokens))
        return self._proven(Trace(prompt, targets, settings, self.precision, logits=scores, routes=routes), path)

    def _proven(self, trace: Trace, path: set[str]) -> Trace:
        """The trace, with what was seen to run during the whole call added to its path."""
        whole_path = ", ".join(filter(None, [*sorted(path), trace.path]))
        return replace(trace, path=whole_path, default_attention=self.model.config._attn_implementation)

    @contextlib.contextmanager
    def _call(self, passes: Passes, settings: Decoding) -> Iterator[set[str]]:
        """Set the model up for one call. Yields the set that collects the proof of what ran."""
        require_device()
        compiled = isinstance(settings, Greedy) and settings.compiled
        with (
            within_memory("the device"),
            isolated(self.model, forget=self.forgets),
            kernels.running(self.model, settings.attention, self.precision.weights) as path,
            # Hooks would be compiled with the model, so a compiled call shows neither its passes nor its routing.
            compiling.decoding(self.model, path) if compiled else passes.recording(),
        ):
            yield path

    def _generate(
        self, prompts: Sequence[Sequence[int]], settings: Decoding, **more: Any
    ) -> tuple[Any, int, list[int]]:
        """Returns the output, the column at which new tokens start, and each row's padding before it."""
        inputs, paddings = calls.inputs(self.model, prompts, settings.prefix, self._pad)
        start = inputs.get("decoder_input_ids", inputs["input_ids"]).shape[1]
        if not settings.prefix:  # let the engine start its decoder, as it does for most users
            inputs = {name: value for name, value in inputs.items() if not name.startswith("decoder_")}
        inputs = releases.without_refused_mask(self.model, inputs)
        arguments = calls.arguments(self.model, settings)
        with (
            releases.visible_chunks(self.model) if getattr(settings, "chunk", None) else contextlib.nullcontext(),
            engine_call(f"{settings} on a batch with prompt lengths {[len(prompt) for prompt in prompts]}"),
        ):
            output = self.model.generate(**inputs, **arguments | more)
        return output, start, paddings

    def _greedy(
        self, prompts: Sequence[Sequence[int]], settings: Greedy, passes: Passes, **more: Any
    ) -> tuple[list[Trace], Any]:
        output, start, paddings = self._generate(prompts, settings, **more)
        proof = calls.prove(settings, output, passes.seen, start)
        logits = _array(torch.stack(releases.step_logits(output), dim=1))
        traces = []
        for row, (prompt, padding) in enumerate(zip(prompts, paddings, strict=True)):
            tokens = self._without_padding(output.sequences[row, start:].tolist(), settings)
            trace = Trace(
                tuple(prompt),
                tuple(tokens),
                settings,
                self._precision(settings),
                logits=logits[row, : len(tokens)],
                routes=passes.routes([row] * len(passes.seen), padding, start - padding + len(tokens) - 1),
                path=proof,
            )
            traces.append(trace)
        return traces, releases.cache_in(output)

    def _without_padding(self, tokens: list[int], settings: Decoding) -> list[int]:
        """Drop the padding after an end token. Anything else after it stays, for the judge to see."""
        for index, token in enumerate(tokens):
            if token in settings.end_tokens and set(tokens[index + 1 :]) <= {self._pad}:
                return tokens[: index + 1]
        return tokens

    def _precision(self, settings: Decoding) -> Precision:
        return replace(self.precision, cache="float8") if settings.cache == "float8" else self.precision


def _array(tensor: torch.Tensor) -> Floats:
    return tensor.float().cpu().numpy().copy()
