"""The second way of running a model, as traces: a function, a loaded model, or a file in its engine."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, Protocol

import torch
import transformers

from inferdiff.adapter import Output
from inferdiff.api import untouched
from inferdiff.core.errors import NotRun, UsageError
from inferdiff.core.interfaces import Engine, EngineInfo, forced_pass
from inferdiff.core.trace import Decoding, Greedy, Precision, Tokens, Trace
from inferdiff.engines import outputs
from inferdiff.engines.transformers import calls, releases
from inferdiff.engines.transformers.passes import Passes

__tracebackhide__ = True

SCORED = 256
"""One pass is compared at its last positions, up to this many: the judge holds each row several times in float64."""
_QUANTIZERS = re.compile(r"torchao\.|torch\.ao\.nn\.quantized|bitsandbytes\.|optimum\.quanto\.|hqq\.")
"""Where the classes of quantized layers and weights come from."""
Run = Callable[[Tokens], Trace]


class Candidate(Protocol):
    name: str

    @property
    def runs(self) -> tuple[Run, ...]:
        """What is done with each prompt."""


class Function:
    """A candidate that is the caller's function. It may choose tokens in any way, so only their scores are judged."""

    def __init__(self, function: Callable[[list[int]], Any], info: EngineInfo, dtype: str) -> None:
        self.name = getattr(function, "__name__", type(function).__name__)
        self._function = function
        self._info = info
        self._precision = Precision.plain(dtype)

    @property
    def runs(self) -> tuple[Run, ...]:
        return (self._call,)

    def _call(self, prompt: Tokens) -> Trace:
        with _noting(f"the candidate with a list of {len(prompt)} token ids"):
            returned = self._function(list(prompt))
        try:
            return self._generated(prompt, returned) if isinstance(returned, Output) else self._passed(prompt, returned)
        except outputs.Malformed as error:
            raise UsageError(f"For a prompt of {len(prompt)} tokens, {self.name} returned {error}.") from None

    def _generated(self, prompt: Tokens, output: Output) -> Trace:
        self._require_declared(output.logprobs if output.logits is None else output.logits)
        trace = outputs.trace_of(output, prompt, Decoding(0), self._precision, self._info.vocabulary)
        length = len(trace.tokens) + (0 if self._info.encoder_decoder else len(prompt))
        if self._info.context and length > self._info.context:
            raise outputs.Malformed(f"{len(trace.tokens)} new tokens, which pass the context of {self._info.context:,}")
        return replace(trace, settings=Decoding(len(trace.tokens)), path="the function's generation")

    def _passed(self, prompt: Tokens, returned: Any) -> Trace:
        logits = getattr(returned, "logits", returned)
        is_a_tuple_of_outputs = isinstance(logits, tuple) and len(logits) < len(prompt)
        if logits is None or isinstance(logits, str | dict) or is_a_tuple_of_outputs:
            raise outputs.Malformed(f"{outputs.kind_of(logits)} in place of an array of logits or an inferdiff.Output")
        if self._info.encoder_decoder:
            raise outputs.Malformed("logits alone. An encoder-decoder model needs an inferdiff.Output with its tokens")
        self._require_declared(logits)
        rows = outputs.logits_of(logits, len(prompt), self._info.vocabulary)[-SCORED:]
        given, targets, settings = forced_pass(prompt, SCORED, None, False)
        return Trace(given, targets, settings, self._precision, logits=rows, path="the function's logits")

    def _require_declared(self, scores: Any) -> None:
        """Refuse scores in a coarser dtype than was declared. Taking theirs would excuse a cast that is the fault."""
        dtype = str(getattr(scores, "dtype", "")).removeprefix("torch.")
        if dtype in ("float16", "bfloat16") and self._precision.weights not in (dtype, "bfloat16"):
            raise outputs.Malformed(
                f"scores in {dtype}, but is judged as {self._precision.weights}. If it is meant to round so, "
                f'pass dtype="{dtype}"'
            )


class Model:
    """A loaded model, run as its owner set it up. Its raw logits are judged, whatever its settings make of them."""

    def __init__(self, model: Any, dtype: str, new_tokens: int) -> None:
        self._model = model
        self._core = core_of(model)
        self._precision = Precision.plain(dtype)
        self._new_tokens = new_tokens
        self._cache = self._core.generation_config.cache_implementation
        self._compiled = _is_compiled(model, self._core)
        traits = [f"{self._core.config._attn_implementation} attention"]
        if self._cache:
            traits.append(f"{self._cache} cache")
        if self._compiled:
            traits.append("compiled")
        self.name = f"{type(self._core).__name__} ({', '.join(traits)})"

    @property
    def runs(self) -> tuple[Run, ...]:
        return self._pass, self._generate

    def _pass(self, prompt: Tokens) -> Trace:
        given, targets, settings = forced_pass(prompt, SCORED, None, self._core.config.is_encoder_decoder)
        inputs, _ = calls.inputs(self._core, [given], (*settings.prefix, *targets[:-1]), 0)
        passes = Passes(self._core)
        with self._running(passes, f"the candidate on {len(prompt)} tokens"):
            output = self._model(**inputs, use_cache=False, **calls.last_logits(self._core, len(targets)))
        routes = passes.routes([0], 0, len(prompt)) if passes.seen else None
        logits = output.logits[0, -len(targets) :].float().cpu().numpy()
        return Trace(given, targets, settings, self._precision, logits=logits, routes=routes, path="one pass")

    def _generate(self, prompt: Tokens) -> Trace:
        count = self._new_tokens
        drafted = self._core.generation_config.prompt_lookup_num_tokens or 0
        ids = torch.tensor([prompt], device=self._core.device)
        start = 1 if self._core.config.is_encoder_decoder else len(prompt)
        passes = Passes(self._core, rewinds=bool(drafted))
        with self._running(passes, f"the candidate's generate on {len(prompt)} tokens"):
            output = self._model.generate(
                input_ids=ids,
                attention_mask=torch.ones_like(ids),
                **dict.fromkeys(("max_length", "min_length", "max_time", "stop_strings", "penalty_alpha")),
                max_new_tokens=count,
                min_new_tokens=count,
                do_sample=False,
                num_beams=1,
                num_return_sequences=1,
                output_logits=True,
                return_dict_in_generate=True,
            )
        asked = Greedy(count, cache=self._cache if self._cache == "static" else None, draft_tokens=drafted)
        calls.prove(asked, output, passes.seen, start)
        tokens = tuple(output.sequences[0, start:].tolist())
        logits = torch.cat(list(releases.step_logits(output)))[: len(tokens)].float().cpu().numpy()
        # Without a cache each token is routed again at every step, and perhaps otherwise.
        followed = passes.seen and releases.cache_in(output) is not None
        routes = passes.routes([0] * len(passes.seen), 0, start + len(tokens) - 1) if followed else None
        settings = Decoding(len(tokens))
        return Trace(prompt, tokens, settings, self._precision, logits=logits, routes=routes, path="generate")

    @contextlib.contextmanager
    def _running(self, passes: Passes, call: str) -> Iterator[None]:
        """Around each call of the model. A compiled one is not watched: hooks would break up the graph under test."""
        watching = contextlib.nullcontext() if self._compiled else passes.recording()
        with _noting(call), untouched.evaluating(self._model), watching:
            yield


class File:
    """A candidate that is a converted file, in its engine."""

    def __init__(self, name: str, engine: Engine, new_tokens: int) -> None:
        self.name = name
        self._engine = engine
        self._new_tokens = new_tokens

    @property
    def runs(self) -> tuple[Run, ...]:
        return self._pass, self._generate

    def _pass(self, prompt: Tokens) -> Trace:
        return replace(self._engine.prefill(prompt, SCORED, None), path="one pass")

    def _generate(self, prompt: Tokens) -> Trace:
        return replace(self._engine.generate([prompt], Greedy(self._new_tokens))[0], path="greedy decoding")


def core_of(model: torch.nn.Module) -> Any:
    """The model of transformers, also within a wrapper such as torch.compile's. ``None`` if none generates text."""
    for module in model.modules():
        if isinstance(module, transformers.PreTrainedModel) and module.can_generate():
            return module
    return None


def _is_quantized(core: Any) -> bool:
    if getattr(core, "hf_quantizer", None) is not None:
        return True
    if any(hasattr(module, "quantization_scheme") for module in core.modules()):  # a simulated quantization
        return True
    return any(_QUANTIZERS.match(type(part).__module__) for part in (*core.modules(), *core.parameters()))


def require_unquantized(core: Any, role: str) -> None:
    if _is_quantized(core):
        raise NotRun(
            f"the {role} is a quantized model in memory, whose loss cannot be told from a fault. "
            "Save it and pass its folder, or measure the loss with inferdiff.measure_loss"
        )
    if role == "candidate" and core.generation_config.cache_implementation == "quantized":
        raise NotRun("the candidate has a quantized cache, whose loss cannot be told from a fault")


def _is_compiled(model: Any, core: Any) -> bool:
    settings = core.generation_config
    compiles_itself = "static" in (settings.cache_implementation or "") and not settings.disable_compile
    if compiles_itself and (core.device.type != "cpu" or settings.compile_config is not None):
        return True
    return any(
        "_orig_mod" in module._modules
        or module._compiled_call_impl is not None
        or hasattr(module.forward, "_torchdynamo_orig_callable")
        for module in model.modules()
    )


@contextlib.contextmanager
def _noting(call: str) -> Iterator[None]:
    """Add a note to an error in the caller's code. It stays theirs, with its type and its traceback."""
    try:
        yield
    except Exception as error:
        error.add_note(f"This was raised when inferdiff.assert_agree called {call}.")
        raise
