"""Estimates of what a pass of a streamed model takes: memory, and arithmetic."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from inferdiff.reference.layout import Layout, Room
from inferdiff.reference.passes import Pass

_BETWEEN_LAYERS = 2.5
"""The copies of its hidden states that a pass holds while it waits for a layer."""
_AMONG_EXPERTS = 6
"""Those that it holds while it waits for an expert."""
_TEMPORARIES = 3
"""The copies of its largest tensor that a running pass holds."""
_FRAGMENTED = 1.2
"""What the allocator takes for tensors that live long, among many that do not."""
_OVERHEAD = 60_000
"""The bytes of a paused call's stack, and of its copy of a layer's modules."""


class PassSizes:
    def __init__(self, layout: Layout, room: Room, plain_itemsize: int, wide_itemsize: int) -> None:
        self._layout = layout
        self._room = room
        self._itemsizes = {False: plain_itemsize, True: wide_itemsize}
        config = layout.config
        matrices = [layout.shapes[name] for names in layout.layers.values() for name in names]
        self._widest = max((max(matrix.shape) for matrix in matrices if matrix.ndim == 2), default=0)
        self._hidden = getattr(config, "hidden_size", None) or self._widest
        self._heads = getattr(config, "num_attention_heads", None) or 0
        chosen = getattr(config, "num_experts_per_tok", None)
        self._chosen = chosen if isinstance(chosen, int) else min(8, layout.expert_count)
        self._routed_layers = sum(map(bool, layout.experts.values()))
        self._dense_weights = sum(matrix.numel() for matrix in matrices)
        stacked = [layout.shapes[name] for names in layout.experts.values() for name in names]
        self._expert_weights = sum(experts[0].numel() for experts in stacked)

    def waiting(self, one: Pass) -> int:
        """The bytes that a pass holds while others run."""
        itemsize = self._itemsizes[one.precision is None]
        experts = self._layout.expert_count
        per_token = _BETWEEN_LAYERS * self._hidden * itemsize
        if not self._room.keeps_experts:
            attention_weights = 0 if one.blocks else self._heads * one.tokens  # its layer still refers to them
            per_token = (_AMONG_EXPERTS * self._hidden + attention_weights + experts) * itemsize
            per_token += 8 * self._chosen * experts  # a mask of int64
        per_token += self._routed_layers * (8 * self._chosen + (0 if one.change else itemsize * experts))
        mask = 0 if one.blocks else one.tokens**2 * itemsize
        return int(_FRAGMENTED * len(one.outputs) * (one.tokens * per_token + mask)) + _OVERHEAD

    def running(self, one: Pass) -> int:
        """The further bytes that a pass takes within a layer."""
        scores = self._heads * (one.blocks or one.tokens)
        largest = len(one.outputs) * one.tokens * max(scores, self._widest)
        return _TEMPORARIES * largest * max(4, self._itemsizes[one.precision is None])

    def of_logits(self, one: Pass) -> int:
        """The bytes of a sequence's logits while it is judged: the truth's and the floor's, and a copy of each."""
        logits = len(one.outputs) * one.count * self._layout.config.vocab_size
        return int(2 * logits * (self._itemsizes[True] + 4))

    def multiplications(self, one: Pass) -> int:
        return len(one.outputs) * one.tokens * (self._dense_weights + self._chosen * self._expert_weights)

    def batches(self, passes: Iterable[Pass]) -> Iterator[list[Pass]]:
        """The passes in order, as many at a time as there is room for. Each batch takes one reading of the weights."""
        batch: list[Pass] = []
        waiting = running = 0
        for one in passes:
            if batch and waiting + self.waiting(one) + max(running, self.running(one)) > self._room.passes:
                yield batch
                batch = []
                waiting = running = 0
            batch.append(one)
            waiting += self.waiting(one)
            running = max(running, self.running(one))
        if batch:
            yield batch
