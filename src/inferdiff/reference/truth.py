"""The reference: one cache-free, unpadded, eager pass, in higher precision and in the candidate's own."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from inferdiff.core import suspects
from inferdiff.core.errors import NotRun, first_line
from inferdiff.core.failures import out_of_memory, within_memory
from inferdiff.core.trace import Decoding, Floats, Forced, Ints, Precision, Rescored, Router, Tokens, Trace
from inferdiff.engines.transformers import releases
from inferdiff.engines.transformers.calls import last_logits
from inferdiff.engines.transformers.failures import own_errors
from inferdiff.engines.transformers.loading import decoder_start, describe, isolated
from inferdiff.engines.transformers.routing import Routers
from inferdiff.reference.blocks import in_blocks
from inferdiff.reference.emulation import emulating
from inferdiff.reference.loading import plain_model, truth_model
from inferdiff.reference.precise import promoted, without_optional_kernels
from inferdiff.reference.settings import changed, settings_of
from inferdiff.reference.stored_passes import Arrays, StoredPasses, identity_of

_BATCH_LOGITS = 4_000_000
"""The most logits that one batch of outputs may give."""
_WHOLE = 1100
"""Up to this many tokens, attention runs in one piece."""
# Rescorings are remembered, since different checks often produce the same tokens. Of large ones, only the fewest are.
_FEWEST_KEPT = 4
_MOST_KEPT = 64
_KEPT_BYTES = 80_000_000


class TransformersReference:
    """The ``Reference`` of core/interfaces.py, which describes its public methods, for a model of transformers."""

    @within_memory("the reference")
    def __init__(
        self,
        source: Path | torch.nn.Module,
        device: str,
        dtype: str,
        *,
        resident_truth: bool = True,
        offload: Path | None = None,
        weights: Iterable[tuple[str, Floats]] = (),
        store: tuple[Path, int] | None = None,
        room: float = math.inf,
        input_limits: Mapping[str, float] | None = None,
        vocabulary: int | None = None,
    ) -> None:
        """``source`` is a checkpoint, or a loaded model, which is left as it is.

        ``weights`` replace its own, where the candidate holds them rounded or quantized. With a folder to ``offload``
        to, a checkpoint's layers stay on disk. ``store`` is a folder for slow passes, and the bytes that it may hold.
        ``room`` is the free memory, in bytes. ``vocabulary`` is the candidate's size, where it has dropped the padding.
        """
        self.model = plain_model(source, device, dtype, offload, weights)
        self.info = describe(self.model)
        self._limits = input_limits
        self._vocabulary = vocabulary
        self._wide = torch.float64 if dtype == "float32" else torch.float32
        self.truth = truth_model(self.model, self._wide, resident=resident_truth and offload is None)
        self._skipped = _skipped_token(self.model)
        self._recent: dict[object, Rescored] = {}
        self._store = None if offload else store
        self._room = room

    def rescore(self, trace: Trace) -> Rescored:
        key = _key(trace)
        rescored = self._recent.pop(key, None) or self._rescore(trace)
        self._recent[key] = rescored
        while _too_many(self._recent.values()):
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
        for length, alike in itertools.groupby(endings, key=lambda fed: len(fed) + 1):
            rows = max(1, _BATCH_LOGITS // (length * releases.decoder_config(self.model.config).vocab_size))
            while batch := list(itertools.islice(alike, rows)):
                with self._pass(self.truth, Routers(), len(prompt)), promoted(self._wide):
                    logits = self._forward(self.truth, prompt, [(*settings.prefix, *fed) for fed in batch], length)
                for fed, row in zip(batch, logits, strict=True):
                    whole = [(*fed, last) for last in endings[fed]]
                    chosen = row.gather(-1, torch.tensor(whole, device=row.device).T).T
                    sums = (chosen - row.logsumexp(-1)).sum(-1)
                    totals.update(zip(whole, sums.tolist(), strict=True))
        return [totals[output] for output in outputs]

    @within_memory("the reference")
    def best_tokens(self, tokens: Tokens, count: int) -> Ints:
        # On a CPU the float32 truth of a 16-bit model is the faster of the two.
        model = self.truth if self._wide == torch.float32 and self.model.device.type == "cpu" else self.model
        wide = promoted(self._wide) if model is self.truth else contextlib.nullcontext()
        with self._pass(model, Routers(), len(tokens)), wide:
            return self._forward(model, tokens[:-1], [()], count)[0].argmax(-1).cpu().numpy()

    def next_logits(self, prompt: Tokens, outputs: Sequence[Tokens], settings: Decoding) -> tuple[Floats, float]:
        key = "next", prompt, outputs, settings.prefix
        logits, closest = self._stored_or_computed(key, lambda: self.fresh_next_logits(prompt, outputs, settings))
        return logits, float(closest)

    @within_memory("the reference")
    def fresh_next_logits(self, prompt: Tokens, outputs: Sequence[Tokens], settings: Decoding) -> Arrays:
        """``next_logits``, but never from a stored pass, so that hooks on the truth see it."""
        routers = Routers()
        with self._pass(self.truth, routers, len(prompt)), promoted(self._wide):
            logits = self._forward(self.truth, prompt, [(*settings.prefix, *output) for output in outputs], 1)
        closest = math.inf
        for scores, chosen in zip(routers.scores, routers.chosen, strict=True):
            ranked = scores.sort(descending=True).values
            count = chosen.shape[-1]
            if count < ranked.shape[-1]:
                gaps = (ranked[:, count - 1] - ranked[:, count]) / ranked[:, 0].abs()
                closest = min(closest, float(gaps.min()))
        return _array(logits[:, 0]), np.array(closest)

    def settings(self) -> dict[str, float]:
        return settings_of(self.truth)

    def altered(self, trace: Trace, name: str, value: float, rows: Ints, ids: Ints) -> Floats:
        key = (_key(trace), name, value, rows.tobytes(), ids.tobytes())
        logprobs: Floats = self._stored_or_computed(key, lambda: [self._altered(trace, name, value, rows, ids)])[0]
        return logprobs

    def _altered(self, trace: Trace, name: str, value: float, rows: Ints, ids: Ints) -> Floats:
        prompt = trace.prompt
        routes = [torch.as_tensor(route) for route in trace.routes or ()]
        if name == suspects.BOS:
            bos = getattr(releases.decoder_config(self.model.config), "bos_token_id", None)
            if type(bos) is not int or (value < 0 and (prompt[0] != bos or len(prompt) == 1)):
                raise NotRun("the prompt has no BOS token to lose or to repeat")
            prompt = prompt[1:] if value < 0 else (bos, *prompt)
            routes = []
        is_a_setting = name not in (suspects.BOS, suspects.SHIFT)
        with (
            changed(self.truth, name, value) if is_a_setting else contextlib.nullcontext(),
            self._pass(self.truth, Routers(routes or None), len(prompt) + len(trace.tokens)),
            promoted(self._wide),
        ):
            [logits] = self._forward(self.truth, prompt, [_fed(trace)], len(trace.tokens))
        if name == suspects.SHIFT:
            logits = logits.roll(int(value), 0)
        logits = logits[torch.as_tensor(rows)] / trace.temperature
        listed = logits.gather(-1, torch.as_tensor(ids, device=logits.device))
        return _array(listed - logits.logsumexp(-1, keepdim=True))

    @within_memory("the reference")
    def freely_routed(self, trace: Trace) -> Floats:
        given = len(trace.prompt) + len(trace.settings.prefix)
        with (
            self._pass(self.model, Routers(), given + len(trace.tokens)),
            emulating(self.model, trace.precision, given, self._limits) as more,
        ):
            logits = self._forward(self.model, trace.prompt, [_fed(trace)], len(trace.tokens), **more)[0]
        return _array(logits) / trace.temperature

    def _rescore(self, trace: Trace) -> Rescored:
        truth, plain, softmax_error, *routed = self._stored_or_computed(_key(trace), lambda: self._both_passes(trace))
        if trace.temperature != 1:
            truth = truth / trace.temperature
            plain = plain / trace.temperature
        routers = tuple(Router(*routed[start : start + 3]) for start in range(0, len(routed), 3))
        length = len(trace.prompt) + len(trace.settings.prefix) + len(trace.tokens)
        return Rescored(truth, plain, trace.precision, length, softmax_error, routers)

    def _both_passes(self, trace: Trace) -> Arrays:
        """The true logits, the plain ones, the error of a float32 softmax, and then the three fields of each router."""
        fed = _fed(trace)
        count = len(trace.tokens)
        if self._skipped in (*trace.prompt, *fed):
            raise NotRun("the tokens hold the padding id, which this model's plain pass takes for padding")
        given = len(trace.prompt) + len(trace.settings.prefix)
        true_routers = Routers([torch.as_tensor(route) for route in trace.routes] if trace.routes else None)
        with self._pass(self.truth, true_routers, given + count), promoted(self._wide):
            truth = self._forward(self.truth, trace.prompt, [fed], count)
        plain_routers = Routers(true_routers.chosen)
        with (
            self._pass(self.model, plain_routers, given + count),
            emulating(self.model, trace.precision, given, self._limits) as more,
        ):
            plain = self._forward(self.model, trace.prompt, [fed], count, **more)
        arrays: list[Any] = [_array(truth[0]), _array(plain[0]), _array(_softmax_error(plain[0]))]
        for exact, noisy, chosen in zip(true_routers.scores, plain_routers.scores, true_routers.chosen, strict=True):
            arrays += [_array(exact), _array(noisy), chosen.cpu().numpy()]
        return arrays

    @within_memory("the reference")
    def _stored_or_computed(self, key: object, compute: Callable[[], Arrays]) -> Arrays:
        if self._stored is None:
            return compute()
        return self._stored.kept((key, self._limits, self._vocabulary), compute)

    @functools.cached_property
    def _stored(self) -> StoredPasses | None:
        if self._store is None:
            return None
        precision = Precision.plain(str(self.model.dtype).removeprefix("torch."))
        probe = self._both_passes(Trace(self._probe(4), (0,), Forced(1), precision))
        return StoredPasses(*self._store, identity_of(self.model, probe))

    @functools.cached_property
    def _runs_in_blocks(self) -> bool:
        """Whether attention in blocks gives what the model gives without them."""

        def logits(blocks: contextlib.AbstractContextManager[None]) -> torch.Tensor:
            with self._pass(self.truth, Routers()), promoted(self._wide), blocks:
                return self._forward(self.truth, self._probe(24), [()], 24)

        with contextlib.suppress(NotRun):
            parts = logits(in_blocks(self.truth, 7))
            whole = logits(contextlib.nullcontext())
            return bool((whole - parts).abs().max() <= 1000 * torch.finfo(self._wide).eps * whole.abs().max())
        return False

    def _probe(self, length: int) -> Tokens:
        return tuple(token for token in range(10, 11 + length) if token != self._skipped)[:length]

    @contextlib.contextmanager
    def _pass(self, model: Any, routers: Routers, length: int = 0) -> Iterator[None]:
        """Around each pass: plain kernels, watched routers, and any error as ``NotRun``.

        ``length`` is that of the sequence, where it may be long.
        """
        blocks = self._within_memory(model, length)
        try:
            with own_errors(), isolated(model), without_optional_kernels(model), routers.watching(model), blocks:
                yield
        except NotRun:
            raise
        except Exception as error:
            cause = "ran out of memory" if out_of_memory(error) else f"failed: {first_line(error)}"
            raise NotRun(f"the reference pass {cause}") from error

    def _forward(self, model: Any, prompt: Tokens, outputs: Sequence[Tokens], count: int, **more: Any) -> torch.Tensor:
        """The logits at the last ``count`` positions of each output. Outputs have one length, so none is padded."""
        if model.config.is_encoder_decoder:
            start = decoder_start(model)
            rows = {"input_ids": [prompt] * len(outputs), "decoder_input_ids": [(start, *output) for output in outputs]}
        else:
            rows = {"input_ids": [(*prompt, *output) for output in outputs]}
        inputs = {name: torch.tensor(value, device=model.device) for name, value in rows.items()}
        logits: torch.Tensor = model(**inputs, use_cache=False, **more, **last_logits(model, count)).logits
        return logits[:, -count:, : self._vocabulary]

    def _within_memory(self, model: Any, length: int) -> contextlib.AbstractContextManager[None]:
        """Attention in blocks where the sequence is long. Raises ``NotRun`` if that cannot be, and it does not fit."""
        if length <= _WHOLE:
            return contextlib.nullcontext()
        if self._runs_in_blocks:
            return in_blocks(model)
        heads = getattr(releases.decoder_config(model.config), "num_attention_heads", 1)
        squares = 4 * heads * length**2 * self._wide.itemsize
        # A GPU refuses what does not fit, where the system would kill the process.
        if self.info.attention_features and squares > self._room:
            raise NotRun(f"the reference's attention over {length:,} tokens does not fit into memory")
        return contextlib.nullcontext()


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


def _too_many(kept: Collection[Rescored]) -> bool:
    size = sum(rescored.truth.nbytes + rescored.plain.nbytes + _router_bytes(rescored) for rescored in kept)
    return len(kept) > (_FEWEST_KEPT if size > _KEPT_BYTES else _MOST_KEPT)


def _router_bytes(rescored: Rescored) -> int:
    return sum(router.truth.nbytes + router.plain.nbytes for router in rescored.routers)


def _skipped_token(model: Any) -> int | None:
    """The id that gets no position, in a model that numbers its positions from the ids. A cache counts it."""
    numbering = ("create_position_ids_from_input_ids", "make_positions")
    for module in model.modules():
        if any(hasattr(module, name) for name in numbering):
            return getattr(module, "padding_idx", None)
    return None


def _array(tensor: torch.Tensor) -> Floats:
    return (tensor if tensor.dtype == torch.float64 else tensor.float()).cpu().numpy().copy()
