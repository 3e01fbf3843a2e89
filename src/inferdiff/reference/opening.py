"""Make the reference for a model: in memory if it fits there, and else streamed."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

from inferdiff.core.deferral import Deferral
from inferdiff.core.errors import NotRun, UsageError
from inferdiff.models import memory
from inferdiff.models.weight_source import WeightSource
from inferdiff.reference import assembly
from inferdiff.reference.layout import CapTooSmall, Layout, room_within
from inferdiff.reference.precise import wide_dtype
from inferdiff.reference.sweeps import StreamedReference
from inferdiff.reference.truth import TransformersReference


def open_reference(
    source: WeightSource,
    parameters: int,
    device: str,
    dtype: str,
    *,
    cap: int | None = None,
    deferral: Deferral | None = None,
    store: tuple[Path, int] | None = None,
    input_limits: Mapping[str, float] | None = None,
    vocabulary: int | None = None,
) -> TransformersReference:
    """``cap`` is that of ``--memory``. The two classes describe the other arguments."""
    room = memory.room_for_reference(parameters, device, dtype, cap)
    if memory.must_stream(parameters, dtype, room):
        require_streamable(source, dtype, room, cap)
        return StreamedReference(
            source, device, dtype, room, deferral, input_limits=input_limits, vocabulary=vocabulary
        )
    return TransformersReference(
        source,
        device,
        dtype,
        resident_truth=memory.holds_a_wide_copy(parameters, dtype, room),
        store=store,
        room=memory.free_bytes(device),
        input_limits=input_limits,
        vocabulary=vocabulary,
    )


def require_streamable(source: WeightSource, dtype: str, room: int, cap: int | None) -> None:
    """Refuse files that are not whole, and a ``room`` that does not hold one layer. ``cap`` is the user's, if any."""
    source.check()
    try:
        room_within(room, Layout(assembly.skeleton_in(source, dtype)), wide_dtype(dtype).itemsize)
    except CapTooSmall as shortage:
        if room == cap:
            raise UsageError(f"--memory is too small: {shortage}.") from None
        raise NotRun(f"too little memory is free: {shortage}") from None
