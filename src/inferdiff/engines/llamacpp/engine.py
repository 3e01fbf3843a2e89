"""The adapter for llama.cpp: ``Llama.generate``, with the cache type, kernel and batch sizes that a check asks for."""

from __future__ import annotations

import contextlib
import functools
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import llama_cpp
import numpy as np
from llama_cpp.llama_speculative import LlamaPromptLookupDecoding

from inferdiff.core.errors import NotRun, UsageError
from inferdiff.core.failures import engine_call
from inferdiff.core.interfaces import EngineInfo, forced_pass
from inferdiff.core.trace import Decoding, Floats, Greedy, Ints, Precision, Trace
from inferdiff.engines.llamacpp import log, session
from inferdiff.engines.llamacpp.routing import Routing
from inferdiff.engines.sessions import HasSessions, Session


class _Cache(NamedTuple):
    ggml_type: int
    name_in_log: str
    format: str


_CACHES = {
    "float32": _Cache(0, "f32", "float32"),
    "float16": _Cache(1, "f16", "float16"),
    "bfloat16": _Cache(30, "bf16", "bfloat16"),
    "q8_0": _Cache(8, "q8_0", "int8"),
    "q4_0": _Cache(2, "q4_0", "int4"),
}
_NO_GPU = (
    'this llama.cpp has no GPU support: add --python "$(inferdiff worker llamacpp-cuda)", '
    'or build it with CMAKE_ARGS="-DGGML_CUDA=on"'
)
_CONTEXT_STEP = 1024
_BLAS_ROWS = 32
"""ggml hands a product to BLAS only if all three of its sizes reach this."""
_SPLIT_ONLY_IN_BATCHES = re.compile(r"splits = (?!1 )\d+ (\(with bs=\d+\),|/) 1\b")
"""The graph of a large batch is split between two backends, and that of one token is not. Builds word it two ways."""


@dataclass(frozen=True)
class _Setup:
    """What llama.cpp fixes when it makes a context. Float32 is not its default cache, but hides the least."""

    context: int = _CONTEXT_STEP
    cache: str = "float32"
    flash: bool = False
    batch: int = 512
    micro_batch: int = 512
    all_logits: bool = False


class LlamaCppEngine(HasSessions):
    def __init__(self, path: Path, device: str, precision: Precision, shows_routing: bool = False) -> None:
        """``precision`` is that of the file's matrix products, with a float32 cache."""
        self._shows_routing = shows_routing
        if device != "cpu" and not llama_cpp.llama_supports_gpu_offload():
            raise NotRun(_NO_GPU)
        self._path = path
        self._device = device
        self._precision = precision
        self._loaded: tuple[_Setup, Any, str] | None = None
        try:
            llama, _ = self._llama(_Setup())
        except NotRun as refusal:
            raise UsageError(f"llama.cpp cannot load {path}: {log.trouble()}") from refusal
        if llama_cpp.llama_model_has_encoder(llama.model):
            raise NotRun("llama-cpp-python does not run encoder-decoder models")
        self.info = EngineInfo(
            version=llama_cpp.__version__,
            vocabulary=llama.n_vocab(),
            context=llama_cpp.llama_model_n_ctx_train(llama.model) or None,
            encoder_decoder=False,
            end_tokens=tuple(token for token in [llama.token_eos()] if token >= 0),
            attention_features=("self-attention",),
            settings={"repeat_penalty": (1.0, 1.3), "n_batch": (session.BATCH, 5)},
            calls=("generate", "abandon", "fail", "reset"),
        )
        head = re.search(r"n_embd_head_k += (\d+)", log.text())
        self._head_size = int(head[1]) if head else 0
        self._multiplies_in_blas = device == "cpu" and _multiplies_in_blas(log.text())

    def generate(self, prompts: Sequence[Sequence[int]], settings: Greedy) -> list[Trace]:
        [prompt] = prompts
        with self._call(settings, len(prompt)) as (llama, blank, fed):
            trace = self._greedy(llama, blank, prompt, settings)
        proof = []
        if settings.chunk:
            if fed[0] != min(settings.chunk, len(prompt)) or len(prompt) <= (settings.micro_chunk or settings.chunk):
                raise NotRun("the prompt was not split into chunks")
            proof.append("micro-batches" if settings.micro_chunk else "prefill in chunks")
        if settings.draft:
            if max(fed[1:], default=1) == 1:
                raise NotRun("no draft was proposed")
            proof.append("drafts verified")
        return [replace(trace, path=", ".join([trace.path, *proof]))]

    def converse(self, turns: Sequence[Sequence[int]], settings: Greedy) -> list[Trace]:
        longest = sum(len(turn) + settings.new_tokens for turn in turns)
        with self._call(settings, longest) as (llama, blank, fed):
            traces = [self._greedy(llama, blank, turns[0], settings)]
            for turn in turns[1:]:
                fed.clear()
                settings = replace(settings, prefix=(*settings.prefix, *traces[-1].tokens, *turn))
                traces.append(self._greedy(llama, blank, turns[0], settings))
                if fed[0] > len(turn) + 1:
                    raise NotRun("the engine fed the whole conversation again instead of continuing from its cache")
        return traces

    def reuse(self, shared: Sequence[int], endings: Sequence[Sequence[int]], settings: Greedy) -> list[Trace]:
        traces: list[Trace] = []
        with self._call(settings, len(shared) + max(map(len, endings))) as (llama, blank, fed):
            for ending in endings:
                fed.clear()
                traces.append(self._greedy(llama, blank, (*shared, *ending), settings))
                if len(traces) > 1 and fed and fed[0] > len(ending):
                    raise NotRun("the engine fed the shared start again instead of reusing its cache")
        return [replace(trace, path=f"{trace.path}, prefix reused") for trace in traces]

    def prefill(self, tokens: Sequence[int], scored: int, attention: str | None) -> Trace:
        prompt, targets, settings = forced_pass(tokens, scored, attention, encoder_decoder=False)
        rows = []
        first = len(tokens) - len(targets)
        with (
            self._call(settings, len(tokens)) as (llama, blank, fed),
            engine_call(f"One pass over {len(tokens)} tokens"),
        ):
            for start in range(0, len(tokens), llama.n_batch):  # as `Llama.eval`, which gives all logits or one row
                part = tokens[start : start + llama.n_batch]
                llama._batch.set_batch(part, start, False)
                wanted = range(max(first - start, 0), len(part))
                for index in wanted:
                    llama._batch.batch.logits[index] = True
                llama._ctx.decode(llama._batch)
                rows += [self._row(llama, index).copy() for index in wanted]
        if self._multiplies_in_blas and len(fed) == 1 and len(targets) >= _BLAS_ROWS:
            unrounded = replace(blank.precision, activations="float32")
            blank = replace(blank, precision=unrounded, path=f"{blank.path}, BLAS")
        return replace(blank, prompt=prompt, tokens=targets, logits=np.stack(rows), routes=_routes(llama, len(tokens)))

    def new_session(self) -> Session:
        setup = _Setup(context=session.CONTEXT, batch=session.BATCH, micro_batch=session.BATCH)
        llama, path = self._load(setup)
        return session.LlamaCppSession(
            llama, functools.partial(self._greedy, llama, self._blank(setup, Greedy(0), path))
        )

    def _row(self, llama: Any, index: int) -> Floats:
        return np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(llama.ctx, index), (self.info.vocabulary,))

    def _greedy(self, llama: Any, blank: Trace, prompt: Sequence[int], settings: Greedy, penalty: float = 1.0) -> Trace:
        given = [*prompt, *settings.prefix]
        rows = []
        tokens: list[int] = []
        with engine_call(f"{settings} on a prompt of {len(prompt)} tokens"):
            for token in llama.generate(given, temp=0.0, repeat_penalty=penalty):
                row = llama.scores[len(given) + len(tokens) - 1] if settings.draft else self._row(llama, -1)
                rows.append(row.copy())
                tokens.append(int(token))
                if len(tokens) == settings.new_tokens or token in settings.end_tokens:
                    break
        blank = replace(blank, routes=_routes(llama, len(given) + len(tokens) - 1))
        return replace(blank, prompt=tuple(prompt), tokens=tuple(tokens), settings=settings, logits=np.stack(rows))

    @contextlib.contextmanager
    def _call(self, settings: Decoding, length: int) -> Iterator[tuple[Any, Trace, list[int]]]:
        """Yields an empty context, a trace to fill in, and the length of each batch as it is decoded."""
        setup = self._setup(settings, length + len(settings.prefix) + settings.new_tokens)
        llama, path = self._llama(setup)
        llama.reset()
        llama._ctx.kv_cache_clear()
        drafts = settings.draft_tokens if isinstance(settings, Greedy) and settings.draft else 0
        llama.draft_model = LlamaPromptLookupDecoding(num_pred_tokens=drafts) if drafts else None
        fed: list[int] = []
        decode = llama._ctx.decode

        def counted(batch: Any) -> Any:
            fed.append(batch.n_tokens())
            return decode(batch)

        with mock.patch.object(llama._ctx, "decode", counted):
            yield llama, self._blank(setup, settings, path), fed

    def _blank(self, setup: _Setup, settings: Decoding, path: str) -> Trace:
        """A trace without tokens, which has the precision that this setup computes in."""
        stored = _CACHES[setup.cache].format
        precision = replace(self._precision, cache=stored, queries="int8" if stored == "int4" else stored)
        if setup.flash and setup.cache == "float16":
            precision = replace(precision, attention_sum="float16")
        elif not setup.flash:
            precision = replace(precision, attention_weights=stored)
        if self._device != "cpu":  # CUDA's kernels take 16-bit or TF32 inputs, and some of them sum in 16 bits
            activations = "float16" if precision.activations == "float32" else precision.activations
            precision = replace(precision, activations=activations, accumulation="float16")
        return Trace((), (), settings, precision, path=path)

    def _setup(self, settings: Decoding, length: int) -> _Setup:
        # Flash attention casts a float32 cache to float16, and a quantized cache of values needs it.
        quantized = (settings.cache or "").startswith("q")
        flash = settings.attention == "flash" or quantized
        if quantized and self._head_size % 32:
            raise NotRun(f"a quantized cache needs heads of a multiple of 32 values, and these have {self._head_size}")
        setup = _Setup(
            context=(length // _CONTEXT_STEP + 1) * _CONTEXT_STEP,
            cache=settings.cache or ("float16" if flash else "float32"),
            flash=flash,
            all_logits=isinstance(settings, Greedy) and settings.draft is not None,
        )
        if isinstance(settings, Greedy) and settings.chunk:
            return replace(setup, batch=settings.chunk, micro_batch=settings.micro_chunk or settings.chunk)
        return setup

    def _llama(self, setup: _Setup) -> tuple[Any, str]:
        """The model in this setup, and the proof of that. Only one is kept loaded."""
        if self._loaded and self._loaded[0] != setup:
            self._loaded[1].close()
            self._loaded = None
        self._loaded = self._loaded or (setup, *self._load(setup))
        return self._loaded[1:]

    def _load(self, setup: _Setup) -> tuple[Any, str]:
        if not self._shows_routing:
            return self._load_unwatched(setup)
        routing = Routing()
        with routing.in_new_contexts():
            llama, proof = self._load_unwatched(setup)
        routing.follow(llama)
        llama.routing = routing
        return llama, proof

    def _load_unwatched(self, setup: _Setup) -> tuple[Any, str]:
        log.start()
        kind, _, index = self._device.partition(":")
        threads = int(os.environ.get("OMP_NUM_THREADS", "").partition(",")[0] or 0) or None
        try:
            llama = llama_cpp.Llama(
                str(self._path),
                n_gpu_layers=0 if kind == "cpu" else -1,
                **({"offload_kqv": False, "op_offload": False} if kind == "cpu" else {"split_mode": 0}),
                main_gpu=int(index or 0),
                n_threads=threads,
                n_threads_batch=threads,
                n_ctx=setup.context,
                n_batch=setup.batch,
                n_ubatch=setup.micro_batch,
                flash_attn=setup.flash,
                type_k=_CACHES[setup.cache].ggml_type,
                type_v=_CACHES[setup.cache].ggml_type,
                logits_all=setup.all_logits,
                verbose=True,  # or it sends stderr to /dev/null, and a crash while loading leaves no trace
            )
        except ValueError as error:
            raise NotRun(f"the engine refuses: {log.trouble()}") from error
        return llama, self._proof(llama, setup)

    def _proof(self, llama: Any, setup: _Setup) -> str:
        """Say what the log shows was set up, or raise ``NotRun`` if that is not what was asked for."""
        logged = log.text()
        name = _CACHES[setup.cache].name_in_log
        flash = re.search(r"flash_attn += (1|enabled)", logged) and "forcing off" not in logged
        if bool(flash) != setup.flash:
            raise NotRun(f"llama.cpp ignored the request to turn flash attention {'on' if setup.flash else 'off'}")
        caches = set(re.findall(r"\b[KV] \((\w+)\):", logged))
        if caches != {name} and (caches or setup.cache != "float32"):  # a recurrent model has no such cache
            raise NotRun(f"llama.cpp ignored the request for a {setup.cache} cache")
        if llama_cpp.llama_n_ubatch(llama.ctx) != min(setup.micro_batch, setup.batch):
            raise NotRun("llama.cpp ignored the size of the micro-batches")
        if self._device != "cpu" and not re.search(r"offloaded (\d+)/\1 layers", logged):
            raise NotRun("llama.cpp did not put all layers on the GPU")
        return f"{name} cache, flash attention" if setup.flash else f"{name} cache"


def _multiplies_in_blas(logged: str) -> bool:
    """Whether the log of loading shows that every product of a large batch goes to BLAS.

    BLAS takes dequantized weights and plain activations. Weights that ggml has repacked never go there.
    """
    has_blas = _SPLIT_ONLY_IN_BATCHES.search(logged) is not None
    is_repacked = re.search(r"(REPACK|AMX|KLEIDIAI) model buffer", logged)
    is_dense = re.search(r"n_expert += 0\b", logged) is not None
    widths = [int(width) for width in re.findall(r"n_embd_[kv]_gqa += (\d+)", logged)]
    return has_blas and not is_repacked and is_dense and min(widths, default=0) >= _BLAS_ROWS


def _routes(llama: Any, length: int) -> tuple[Ints, ...] | None:
    return llama.routing.routes(length) if hasattr(llama, "routing") else None
