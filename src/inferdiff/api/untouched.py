"""Work in somebody else's process, and leave it as it was found."""

from __future__ import annotations

import contextlib
import random
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from inferdiff.core.failures import within_memory
from inferdiff.engines.transformers.loading import isolated


@contextlib.contextmanager
def process() -> Iterator[None]:
    """Within, float32 is float32 on every device. Afterwards torch's flags and all random states are as before."""
    devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    with contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.enter_context(torch.random.fork_rng(list(devices), device_type="cuda"))
        stack.enter_context(_full_float32())
        yield


@contextlib.contextmanager
def own_work() -> Iterator[None]:
    """Around inferdiff's own work: no autocast, which is meant for the candidate, and no warnings, which may raise."""
    with (
        within_memory("the reference"),
        contextlib.ExitStack() as stack,
        warnings.catch_warnings(),
        np.errstate(all="ignore"),
    ):
        warnings.simplefilter("ignore")
        for device in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            stack.enter_context(torch.autocast(device, enabled=False))
        yield


@contextlib.contextmanager
def evaluating(model: torch.nn.Module) -> Iterator[None]:
    """Run a model without dropout or gradients. Afterwards it has its own mode, hooks and buffers again."""
    # transformers installs hooks on first use and notes that in an attribute, which `isolated` drops.
    hooks = []
    for module in model.modules():
        for name, table in vars(module).items():
            if name.startswith("_forward") and isinstance(table, dict):
                hooks.append((table, dict(table)))
    try:
        with isolated(model):
            for module in model.modules():
                module.training = False
            yield
    finally:
        for table, before in hooks:
            table.clear()
            table.update(before)


@contextlib.contextmanager
def _full_float32() -> Iterator[None]:
    """Turn TF32 off. torch has older and newer flags, and raises if the older are read while the two differ."""
    backends: Any = torch.backends
    newer = [backends, backends.cudnn, backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn]
    newer += [backends.mkldnn.matmul, backends.mkldnn.conv, backends.mkldnn.rnn]
    before = []
    for flags in newer:  # parents first: a flag that is not set shows its parent's value
        before.append(flags.fp32_precision)
        flags.fp32_precision = "none"
    matmul = torch.get_float32_matmul_precision()
    try:
        cudnn = backends.cudnn.allow_tf32
    except RuntimeError:  # the newer ones now say no
        cudnn = True
    try:
        torch.set_float32_matmul_precision("highest")
        backends.cudnn.allow_tf32 = False
        yield
    finally:
        torch.set_float32_matmul_precision(matmul)
        backends.cudnn.allow_tf32 = cudnn
        for flags, value in zip(newer, before, strict=True):
            flags.fp32_precision = value
