"""The reference: one cache-free, unpadded, eager pass, in higher precision and in the candidate's own."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from inferdiff.core import suspects
from inferdiff.core.deferral import each
from inferdiff.core.errors import NotRun, OutOfReads, Postponed
from inferdiff.core.failures import within_memory
from inferdiff.core.trace import Decoding, Floats, Forced, Ints, Precision, Rescored, Router, Tokens, Trace
from inferdiff.engines.transformers import releases
from inferdiff.engines.transformers.failures import own_errors
from inferdiff.engines.transformers.loading import describe, isolated
from inferdiff.engines.transformers.routing import Routers
from inferdiff.models.weight_source import WeightSource
from inferdiff.reference import blocks
from inferdiff.reference.emulation import emulating, hooked
from inferdiff.reference.loading import plain_model, truth_model
from inferdiff.reference.passes import Pass, Scored, errors_of_routers, failing_as_not_run, forward
from inferdiff.reference.precise import promoted, wide_dtype, without_optional_kernels
from inferdiff.reference.settings import changed, settings_of
from inferdiff.reference.stored_passes import Arrays, StoredPasses, identity_of

_BATCH_LOGITS = 4_000_000
"""The most logits that one batch of outputs may give."""
_WHOLE = 1100
"""Up to this many tokens, attention runs in one piece."""
_MOST_KEPT = 64
_KEPT_BYTES = 80_000_000


class TransformersReference:
    """The ``Reference`` of core/interfaces.py, which describes its public methods, for a model that is in memory."""

    fewest_kept = 4
    """Rescorings are remembered, since different checks often produce the same tokens. Of large ones, only so many."""

    @within_memory("the reference")
    def __init__(
        self,
        source: Path | WeightSource | torch.nn.Module,
        device: str,
        dtype: str,
        *,
        resident_truth: bool = True,
        weights: Iterable[tuple[str, Floats]] = (),
        store: tuple[Path, int] | None = None,
        room: float = math.inf,
        input_limits: Mapping[str, float] | None = None,
        vocabulary: int | None = None,
    ) -> None:
        """``source`` is a checkpoint, weights in any format, or a loaded model, which is left as it is.

        ``weights`` replace its own, where the candidate holds them rounded or quantized. ``store`` is a folder for slow
        passes, and the bytes that it may hold. ``room`` is the free memory, in bytes. ``vocabulary`` is the candidate's
        size, where it has dropped the padding.
        """
        model = plain_model(source, device, dtype, weights)
        self._adopt(
            model, dtype, resident_truth=resident_truth, room=room, input_limits=input_limits, vocabulary=vocabulary
        )
        self._store = store

    def _adopt(
        self,
        model: Any,
        dtype: str,
        *,
        resident_truth: bool,
        room: float,
        input_limits: Mapping[str, float] | None,
        vocabulary: int | None,
    ) -> None:
        self.model = model
        self.info = describe(model)
        self._limits = input_limits
        self._vocabulary = vocabulary
        self._wide = wide_dtype(dtype)
        self.truth = truth_model(model, self._wide, resident=resident_truth)
        self._skipped = _skipped_token(model)
        self._recent: dict[object, Rescored] = {}
        self._store = None
        self._room = room

    def rescore(self, trace: Trace) -> Rescored:
        key = _key(trace)
        rescored = self._recent.pop(key, None) or self._rescore(trace)
        self._recent[key] = rescored
        while _too_many(self._recent.values(), self.fewest_kept):
            del self._recent[next(iter(self._recent))]
        return rescored

    def totals(self, prompt: Tokens, outputs: Sequence[Tokens], settings: Decoding) -> list[float]:
        key = "totals", prompt, outputs, settings.prefix
        [totals] = self._stored_or_computed(key, lambda: [np.array(self._totals(prompt, outputs, settings))])
        return [float(total) for total in totals]

    def _totals(self, prompt: Tokens, outputs: Sequence[Tokens], settings: Decoding) -> list[float]:
        totals: dict[Tokens, float] = {}
        endings: dict[Tokens, list[int]] = {}  # the last token is never fed, so outputs that differ in it share a row
        for output in sorted(outputs, key=len):
            endings.setdefault(output[:-1], []).append(output[-1])

        def add(batch: list[Tokens]) -> None:
            fed_outputs = tuple((*settings.prefix, *fed) for fed in batch)
            [scored] = self._run(Pass(prompt, fed_outputs, len(batch[0]) + 1, blocks=self._blocks_for(len(prompt))))
            for fed, row in zip(batch, scored.logits, strict=True):
                whole = [(*fed, last) for last in endings[fed]]
                chosen = row.gather(-1, torch.tensor(whole, device=row.device).T).T
                sums = (chosen - row.logsumexp(-1)).sum(-1)
                totals.update(zip(whole, sums.tolist(), strict=True))

        batches = []
        for length, alike in itertools.groupby(endings, key=lambda fed: len(fed) + 1):
            rows = max(1, _BATCH_LOGITS // (length * releases.decoder_config(self.model.config).vocab_size))
            while batch := list(itertools.islice(alike, rows)):
                batches.append(batch)
        each(add, batches)
        return [totals[output] for output in outputs]

    @within_memory("the reference")
    def best_tokens(self, tokens: Tokens, count: int) -> Ints:
        # On a CPU the float32 truth of a 16-bit model is the faster of the two.
        by_the_truth = self._wide == torch.float32 and self.model.device.type == "cpu"
        precision = None if by_the_truth else self._own_precision
        [scored] = self._run(Pass(tuple(tokens[:-1]), ((),), count, precision, blocks=self._blocks_for(len(tokens))))
        return scored.logits[0].argmax(-1).cpu().numpy()

    def next_logits(self, prompt: Tokens, outputs: Sequence[Tokens], settings: Decoding) -> tuple[Floats, float]:
        key = "next", prompt, outputs, settings.prefix
        logits, closest = self._stored_or_computed(key, lambda: self._next_logits(prompt, outputs, settings))
        return logits, float(closest)

    def _next_logits(self, prompt: Tokens, outputs: Sequence[Tokens], settings: Decoding) -> Arrays:
        [scored] = self._run(self.pass_for_next(prompt, outputs, settings))
        closest = math.inf
        for scores, chosen in zip(scored.router_scores, scored.routes, strict=True):
            ranked = scores.sort(descending=True).values
            count = chosen.shape[-1]
            if count < ranked.shape[-1]:
                gaps = (ranked[:, count - 1] - ranked[:, count]) / ranked[:, 0].abs()
                closest = min(closest, float(gaps.min()))
        return _array(scored.logits[:, 0]), np.array(closest)

    def pass_for_next(self, prompt: Tokens, outputs: Sequence[Tokens], settings: Decoding) -> Pass:
        """The pass of ``next_logits``."""
        fed = tuple((*settings.prefix, *output) for output in outputs)
        return Pass(tuple(prompt), fed, 1, blocks=self._blocks_for(len(prompt)))

    def settings(self) -> dict[str, float]:
        return settings_of(self.truth)

    def altered(self, trace: Trace, name: str, value: float, rows: Ints, ids: Ints) -> Floats:
        key = (_key(trace), name, value, rows.tobytes(), ids.tobytes())
        logprobs: Floats = self._stored_or_computed(key, lambda: [self._altered(trace, name, value, rows, ids)])[0]
        return logprobs

    def _altered(self, trace: Trace, name: str, value: float, rows: Ints, ids: Ints) -> Floats:
        altered = self._pass_of_the_truth(trace)
        if name == suspects.BOS:
            prompt = altered.prompt
            bos = getattr(releases.decoder_config(self.model.config), "bos_token_id", None)
            if type(bos) is not int or (value < 0 and (prompt[0] != bos or len(prompt) == 1)):
                raise NotRun("the prompt has no BOS token to lose or to repeat")
            altered = replace(altered, prompt=prompt[1:] if value < 0 else (bos, *prompt), routes=None)
        elif name != suspects.SHIFT:
            altered = replace(altered, change=(name, value))
        [logits] = self._run(altered)[0].logits
        if name == suspects.SHIFT:
            logits = logits.roll(int(value), 0)
        logits = logits[torch.as_tensor(rows)] / trace.temperature
        listed = logits.gather(-1, torch.as_tensor(ids, device=logits.device))
        return _array(listed - logits.logsumexp(-1, keepdim=True))

    @within_memory("the reference")
    def freely_routed(self, trace: Trace) -> Floats:
        _, plain = self.truth_and_plain(trace)
        [scored] = self._run(replace(plain, routes=None))
        return _array(scored.logits[0]) / trace.temperature

    def _rescore(self, trace: Trace) -> Rescored:
        truth, plain, softmax_error, *routed = self._stored_or_computed(_key(trace), lambda: self._both_passes(trace))
        if trace.temperature != 1:
            truth = truth / trace.temperature
            plain = plain / trace.temperature
        fields = zip(routed[::3], routed[1::3], routed[2::3], strict=True)
        routers = tuple(Router(scores, float(error), chosen) for scores, error, chosen in fields)
        return Rescored(truth, plain, trace.precision, _length(trace), softmax_error, routers)

    def _both_passes(self, trace: Trace) -> Arrays:
        """The true logits, the plain ones, the error of a float32 softmax, and then the three fields of each router."""
        truth, plain = self._run(*self.truth_and_plain(trace))
        arrays: list[Any] = [_array(truth.logits[0]), _array(plain.logits[0]), _array(_softmax_error(plain.logits[0]))]
        for scores, error, chosen in zip(truth.router_scores, plain.router_errors, truth.routes, strict=True):
            arrays += [_array(scores), np.array(error), chosen.cpu().numpy()]
        return arrays

    def truth_and_plain(self, trace: Trace) -> tuple[Pass, Pass]:
        """The two passes that rescore a trace. The plain one takes the experts that the truth takes."""
        if self._skipped in (*trace.prompt, *_fed(trace)):
            raise NotRun("the tokens hold the padding id, which this model's plain pass takes for padding")
        truth = self._pass_of_the_truth(trace)
        given = len(trace.prompt) + len(trace.settings.prefix)
        return truth, replace(truth, precision=trace.precision, given=given, routes=truth)

    def _pass_of_the_truth(self, trace: Trace) -> Pass:
        in_blocks = self._blocks_for(_length(trace))
        return Pass(tuple(trace.prompt), (_fed(trace),), len(trace.tokens), routes=trace.routes, blocks=in_blocks)

    @within_memory("the reference")
    def _stored_or_computed(self, key: object, compute: Callable[[], Arrays]) -> Arrays:
        if self._stored is None:
            return compute()
        return self._stored.kept((key, self._limits, self._vocabulary), compute)

    @functools.cached_property
    def _stored(self) -> StoredPasses | None:
        if self._store is None:
            return None
        probe = self._both_passes(Trace(self._probe(4), (0,), Forced(1), self._own_precision))
        return StoredPasses(*self._store, identity_of(self.model, probe))

    @property
    def _own_precision(self) -> Precision:
        return Precision.plain(str(self.model.dtype).removeprefix("torch."))

    def _blocks_for(self, length: int) -> int:
        """The queries in a block of attention, if the sequence is long. Raises ``NotRun`` if it cannot fit at all."""
        if length <= _WHOLE:
            return 0
        if self._runs_in_blocks:
            return blocks.QUERIES
        heads = getattr(releases.decoder_config(self.model.config), "num_attention_heads", 1)
        squares = 4 * heads * length**2 * self._wide.itemsize
        # A GPU refuses what does not fit, where the system would kill the process.
        if self.info.attention_features and squares > self._room:
            raise NotRun(f"the reference's attention over {length:,} tokens does not fit into memory")
        return 0

    @functools.cached_property
    def _runs_in_blocks(self) -> bool:
        """Whether attention in blocks gives what the model gives without them."""
        trial = Pass(self._probe(24), ((),), 24)
        try:
            parts, whole = (scored.logits for scored in self._run(replace(trial, blocks=7), trial))
        except (Postponed, OutOfReads):
            raise
        except NotRun:
            return False
        return bool((whole - parts).abs().max() <= 1000 * torch.finfo(self._wide).eps * whole.abs().max())

    def _probe(self, length: int) -> Tokens:
        return tuple(token for token in range(10, 11 + length) if token != self._skipped)[:length]

    def _run(self, *passes: Pass) -> list[Scored]:
        return self.run_here(*passes)

    def run_here(self, *passes: Pass) -> list[Scored]:
        """Run the passes in turn on ``model`` and ``truth`` themselves, so that hooks on those see them."""
        scored: dict[Pass, Scored] = {}
        for one in passes:
            model = self._model_for(one)
            given = [torch.as_tensor(route) for route in one.routes] if isinstance(one.routes, Sequence) else []
            leader = scored[one.routes] if isinstance(one.routes, Pass) else None
            routers = Routers(leader.routes if leader else given or None)
            with (
                failing_as_not_run(),
                self._set_up(model, one),
                self._plainly(model),
                blocks.prepared(model) if one.blocks else contextlib.nullcontext(),
                routers.watching(model),
                self._computing(model, one) as more,
            ):
                logits = forward(model, one.prompt, one.outputs, one.count, **more)
            errors = errors_of_routers(leader.router_scores, routers.scores) if leader and one.measures_routers else []
            scored[one] = Scored(logits[..., : self._vocabulary], routers.scores, routers.chosen, errors)
        return [*scored.values()]

    def run_plainly(self, prompt: Tokens, outputs: tuple[Tokens, ...], count: int) -> None:
        """Run one pass on ``model`` in its own precision, for the sake of its hooks."""
        self.run_here(Pass(prompt, outputs, count, self._own_precision))

    def _model_for(self, one: Pass) -> Any:
        return self.model if one.precision else self.truth

    @contextlib.contextmanager
    def _plainly(self, model: Any) -> Iterator[None]:
        """Around any number of passes: plain kernels, and no state left behind."""
        with own_errors(), isolated(model), without_optional_kernels(model):
            yield

    def _set_up(self, model: Any, one: Pass) -> contextlib.AbstractContextManager[None]:
        """The hooks and the changed setting that all passes of this kind need on their model."""
        if one.precision:
            return hooked(model, one.precision, self._limits)
        return changed(model, *one.change) if one.change else contextlib.nullcontext()

    @contextlib.contextmanager
    def _computing(self, model: Any, one: Pass) -> Iterator[dict[str, Any]]:
        """The arithmetic of one pass. It leaves the model as it is, and yields the extra arguments of the pass."""
        with blocks.in_blocks(model, one.blocks):
            if one.precision:
                with emulating(model, one.precision, one.given) as more:
                    yield more
            else:
                with promoted(self._wide):
                    yield {}


def _length(trace: Trace) -> int:
    return len(trace.prompt) + len(trace.settings.prefix) + len(trace.tokens)


def _key(trace: Trace) -> object:
    routes = tuple(route.tobytes() for route in trace.routes or ())
    return trace.prompt, trace.settings.prefix, trace.tokens[:-1], trace.precision, routes, trace.temperature


def _fed(trace: Trace) -> Tokens:
    """The output tokens that a pass takes as input: the prefix, and all generated ones but the last."""
    return *trace.settings.prefix, *trace.tokens[:-1]


def _softmax_error(logits: torch.Tensor) -> torch.Tensor:
    """For each row, how far its best log-probability in float32 is from that in float64."""

    def best_logprobs(dtype: torch.dtype) -> torch.Tensor:
        return torch.cat([rows.to(dtype).log_softmax(-1).amax(-1) for rows in logits.split(16)])

    return (best_logprobs(torch.float32) - best_logprobs(torch.float64)).abs()


def _too_many(kept: Collection[Rescored], fewest: int) -> bool:
    size = sum(rescored.truth.nbytes + rescored.plain.nbytes + _router_bytes(rescored) for rescored in kept)
    return len(kept) > (fewest if size > _KEPT_BYTES else _MOST_KEPT)


def _router_bytes(rescored: Rescored) -> int:
    return sum(router.truth.nbytes for router in rescored.routers)


def _skipped_token(model: Any) -> int | None:
    """The id that gets no position, in a model that numbers its positions from the ids. A cache counts it."""
    numbering = ("create_position_ids_from_input_ids", "make_positions")
    for module in model.modules():
        if any(hasattr(module, name) for name in numbering):
            return getattr(module, "padding_idx", None)
    return None


def _array(tensor: torch.Tensor) -> Floats:
    return (tensor if tensor.dtype == torch.float64 else tensor.float()).cpu().numpy().copy()
