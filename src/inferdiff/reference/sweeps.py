"""The reference for a model that does not fit: many passes go through the layers together, for one reading."""

from __future__ import annotations

import contextlib
import copy
import functools
import hashlib
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from inferdiff.core.deferral import Deferral
from inferdiff.core.errors import NotRun, Postponed
from inferdiff.core.trace import Rescored, Trace
from inferdiff.core.words import size_in_words
from inferdiff.engines.transformers.calls import last_logits
from inferdiff.engines.transformers.loading import twin
from inferdiff.engines.transformers.routing import Routers
from inferdiff.models import memory
from inferdiff.models.weight_source import WeightSource
from inferdiff.reference import blocks, bodies, lockstep, streaming
from inferdiff.reference.kept_outputs import DecisiveScores, KeptOutputs, Output
from inferdiff.reference.pass_sizes import PassSizes
from inferdiff.reference.passes import Pass, Scored, errors_of_routers, failing_as_not_run, forward
from inferdiff.reference.sweep_progress import SweepProgress
from inferdiff.reference.truth import TransformersReference

_ANY_PASS = 256_000_000
"""One pass alone may take so many bytes under any cap."""


class StreamedReference(TransformersReference):
    """It answers from the passes that sweeps have run. ``deferral`` decides what becomes of any other."""

    fewest_kept = 1

    def __init__(
        self,
        source: WeightSource,
        device: str,
        dtype: str,
        cap: int,
        deferral: Deferral | None = None,
        *,
        input_limits: Mapping[str, float] | None = None,
        vocabulary: int | None = None,
    ) -> None:
        model = streaming.streamed(source, device, dtype, cap, attn_implementation="eager")
        self.store = streaming.store_of(model)
        bodies.split(model, self.store.layout.layers)
        self._adopt(model, dtype, resident_truth=False, room=cap, input_limits=input_limits, vocabulary=vocabulary)
        streaming.widen(self.truth, self._wide)
        self.deferral = deferral or Deferral()
        self.deferral.sweepers.append(self)
        self._outputs = KeptOutputs(self.store.room.outputs)
        self._keys: dict[Hashable, Hashable] = {}
        """For each pass that has followed another: its key among the outputs, which has the routes that it took."""
        self._sizes = PassSizes(self.store.layout, self.store.room, getattr(torch, dtype).itemsize, self._wide.itemsize)
        self.progress = SweepProgress(self.store, self._sizes, self._wide)

    def rescore(self, trace: Trace) -> Rescored:
        rescored = super().rescore(trace)
        self.deferral.answers += 1  # also if it was remembered
        return rescored

    def expect(self, trace: Trace, changes: Iterable[tuple[str, float]]) -> None:
        """Ask for the passes that pooling a trace will need: with these small changes, and with free routers."""
        truth, plain = self.truth_and_plain(trace)
        passes = [truth, plain, *(replace(truth, change=change, routes=truth.routes or truth) for change in changes)]
        if self.store.layout.expert_count and not trace.routes:
            passes.append(replace(plain, routes=None))
        with contextlib.suppress(Postponed):
            self._have_run(passes)

    def forget(self) -> None:
        self._outputs.clear()
        self._keys.clear()

    def sweep(self, passes: Sequence[Pass]) -> None:
        missing = {_request(one): one for one in passes if self._key(one) not in self._outputs}
        for batch in map(self._with_leaders, self._sizes.batches([*missing.values()])):
            self.store.drop()
            memory.give_back()
            self.progress.begins(batch)
            for one, output in zip(batch, self._run_together(batch), strict=True):
                if isinstance(one.routes, Pass) and not one.measures_routers:
                    self._keys[_request(one)] = _with_routes(one, self._outputs[self._key(one.routes)].routes)
                self._outputs[self._key(one)] = output
            self.progress.ends()
        self.store.drop()
        memory.give_back()

    def _with_leaders(self, batch: Sequence[Pass]) -> list[Pass]:
        """The batch with each truth whose routers a plain pass is to be compared with. It may have run before."""
        passes: dict[Hashable, Pass] = {}
        for one in batch:
            leader = one.routes
            if isinstance(leader, Pass) and one.measures_routers and self._may_route(leader):
                passes.setdefault(_request(leader), leader)
            passes.setdefault(_request(one), one)
        return [*passes.values()]

    def _may_route(self, one: Pass) -> bool:
        return self._key(one) not in self._outputs or bool(self._outputs[self._key(one)].routes)

    def _run(self, *passes: Pass) -> list[Scored]:
        self._have_run(passes)
        self.deferral.answers += len(passes)
        return [self._finished(one, self._outputs[self._key(one)]) for one in passes]

    def _have_run(self, passes: Sequence[Pass]) -> None:
        missing = [one for one in passes if self._key(one) not in self._outputs]
        for one in missing:
            self._require_room_for(one)
        if missing:
            self.deferral.ask(self, missing)

    def _require_room_for(self, one: Pass) -> None:
        room = self.store.room
        in_the_layers = self._sizes.waiting(one) + self._sizes.running(one)
        for needed, available in ((in_the_layers, room.passes), (self._sizes.of_logits(one), room.cap)):
            if needed > max(available, _ANY_PASS):
                more = size_in_words(needed - available, round_up=True)
                raise NotRun(f"the reference's pass over {one.tokens:,} tokens needs {more} more memory: see --memory")

    def _key(self, one: Pass) -> Hashable:
        request = _request(one)
        return self._keys.get(request, request)

    def _blocks_for(self, length: int) -> int:
        """Until the trial of attention in blocks has run, that is taken to work. So both run in one sweep."""
        try:
            return super()._blocks_for(length)
        except Postponed:
            return blocks.QUERIES

    def _run_together(self, batch: Sequence[Pass]) -> list[Output]:
        """The first half of each pass. Passes of one kind share a twin of the model, with its changes and its hooks."""
        routers: dict[Hashable, Routers] = {}
        for one in batch:
            routers[_request(one)] = Routers(self._routes_to_follow(one, routers))
        try:
            with contextlib.ExitStack() as stack, failing_as_not_run():
                stack.enter_context(self._plainly(self.model))
                if any(one.blocks for one in batch):
                    stack.enter_context(blocks.prepared(self.model))
                twins = {}
                for one in {(one.precision, one.change): one for one in batch}.values():
                    twins[one.precision, one.change] = model = twin(self._model_for(one))
                    stack.enter_context(self._set_up(model, one))
                calls = [
                    functools.partial(self._first_half, twins[one.precision, one.change], one, routers[_request(one)])
                    for one in batch
                ]
                outputs = lockstep.together(calls, self.progress.reaches)
                return [_with_routers(output, one, routers) for output, one in zip(outputs, batch, strict=True)]
        except NotRun as reason:
            return [Output.failed(reason)] * len(batch)

    def _routes_to_follow(self, one: Pass, running: Mapping[Hashable, Routers]) -> Sequence[torch.Tensor] | None:
        if not isinstance(one.routes, Pass):
            return [torch.as_tensor(route) for route in one.routes] if one.routes else None
        if leader := running.get(_request(one.routes)):
            return leader.chosen  # it goes first at every stop, so this list is always ahead
        return self._outputs[self._key(one.routes)].routes

    def _first_half(self, model: Any, one: Pass, routers: Routers) -> Output:
        @contextlib.contextmanager
        def watching(layer: Any) -> Iterator[None]:
            with routers.watching(layer):
                yield
            if one.change or (one.precision and not one.measures_routers):  # nothing asks for these
                routers.scores.clear()

        streaming.AROUND_A_LAYER.set(watching)
        try:
            with failing_as_not_run(), self._computing(model, one) as more, bodies.first_half() as outputs:
                forward(model, one.prompt, one.outputs, one.count, **more)
        except NotRun as reason:
            return Output.failed(reason)
        if last_logits(model, one.count) and not model.config.is_encoder_decoder:
            outputs = [_last_positions(output, one.count) for output in outputs]
        return Output(_moved(outputs, "cpu"), [], _moved(routers.chosen, "cpu"))

    def _finished(self, one: Pass, output: Output) -> Scored:
        """The second half of a pass."""
        if output.failure:
            raise NotRun(output.failure)
        without_a_cache = one.precision and replace(one.precision, cache=one.precision.weights)
        with bodies.second_half(_moved(output.bodies, self.store.device)):
            [scored] = self.run_here(replace(one, precision=without_a_cache, routes=None, blocks=0))
        router_scores = [scores.among_all() for scores in output.router_scores]
        return Scored(scored.logits, router_scores, output.routes, output.router_errors)


def _with_routers(output: Output, one: Pass, running: Mapping[Hashable, Routers]) -> Output:
    """The output with what the judge needs of its routers' scores."""
    scores = running[_request(one)].scores
    if output.failure or not scores:
        return output
    if isinstance(one.routes, Pass):
        return replace(output, router_errors=errors_of_routers(running[_request(one.routes)].scores, scores))
    return replace(output, router_scores=[*map(DecisiveScores.of, _moved(scores, "cpu"), output.routes)])


def _request(one: Pass) -> Hashable:
    """What a pass is known by before it has run."""
    if isinstance(one.routes, Pass):
        return one.inputs, _request(one.routes)
    return _with_routes(one, one.routes or ())


def _with_routes(one: Pass, routes: Sequence[Any]) -> Hashable:
    digest = hashlib.sha256()
    for route in routes:
        digest.update(np.asarray(route, np.int64).tobytes())
    return one.inputs, digest.digest()


def _last_positions(output: Any, count: int) -> Any:
    """A body's output with only those hidden states that the output layer will be given."""
    hidden = getattr(output, "last_hidden_state", None)
    if hidden is None or hidden.ndim != 3:
        return output
    shorter = copy.copy(output)
    shorter.last_hidden_state = hidden[:, -count:].clone()
    return shorter


def _moved(tensors: Any, device: str) -> Any:
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), tensors)
