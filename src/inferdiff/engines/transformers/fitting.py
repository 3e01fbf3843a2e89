"""Restate a call of torch's fused attention so that one of its CUDA kernels takes it, and computes the same.

Left alone, torch would send such a call to another kernel.
"""

from __future__ import annotations

import itertools
from typing import Any

import torch


def fitted(
    attend: Any, takes: Any, query: Any, key: Any, value: Any, attn_mask: Any = None, **options: Any
) -> torch.Tensor:
    """Call ``attend`` in a form that the kernel takes. ``takes`` has the same arguments, and tells whether it does."""
    if not takes(query, key, value, attn_mask, **options) and options.pop("enable_gqa", False):
        key = key.repeat_interleave(query.shape[1] // key.shape[1], dim=1)
        value = value.repeat_interleave(query.shape[1] // value.shape[1], dim=1)
    if attn_mask is not None and not takes(query, key, value, attn_mask, **options):
        attn_mask = attn_mask.clone(memory_format=torch.contiguous_format)  # an axis of size one may have any stride
        if attn_mask.dtype == torch.bool and not takes(query, key, value, attn_mask, **options):
            return without_a_mask(attend, query, key, value, attn_mask, **options)
    output: torch.Tensor = attend(query, key, value, attn_mask, **options)
    return output


def without_a_mask(attend: Any, query: Any, key: Any, value: Any, mask: Any, **options: Any) -> torch.Tensor:
    """Hand the kernel only the keys that the mask shows, row by row, as engines do for flash attention."""
    if mask.ndim != 4 or mask.shape[1] != 1:
        return torch.as_tensor(attend(query, key, value, mask, **options))
    output: torch.Tensor = query.new_zeros((*query.shape[:-1], value.shape[-1]))
    for row, shown in enumerate(mask[:, 0].expand(len(query), query.shape[2], key.shape[2]).cpu()):
        seeing = shown.any(-1).nonzero()[:, 0]  # a query that is padding sees nothing
        for queries, keys, causal in calls_for(shown[seeing]):
            queries = seeing[queries].to(query.device)
            keys = keys.to(query.device)
            selections = ((query, queries), (key, keys), (value, keys))
            parts = [tensor[row][:, positions].transpose(0, 1) for tensor, positions in selections]
            output[row][:, queries] = attend(*parts, None, **options | {"is_causal": causal}).transpose(0, 1)
    return output


def calls_for(shown: torch.Tensor) -> list[tuple[torch.Tensor, torch.Tensor, bool]]:
    """The unmasked calls that compute what a mask shows: their queries and keys by row, and whether each is causal."""
    if not len(shown):
        return []
    queries = torch.arange(len(shown))
    keys = shown.any(0).nonzero()[:, 0]
    if (shown == shown[0]).all():
        return [(queries[None], keys[None], False)]
    triangle = torch.ones(len(shown), len(keys), dtype=torch.bool).tril()
    is_causal = (shown[:, keys] == triangle).all(-1)
    head = min(int(is_causal.cumprod(0).sum()), len(keys))  # how many of the first queries one causal call serves
    calls = [(queries[None, :head], keys[None, :head], True)] if head else []
    counts = shown.sum(-1).tolist()
    for count, run in itertools.groupby(range(head, len(shown)), key=counts.__getitem__):  # past a window's start
        alone = torch.tensor(list(run))
        calls.append((alone[:, None], shown[alone].nonzero()[:, 1].reshape(-1, count), False))
    return calls


def cuda_takes(kernel: str, query: Any, key: Any, value: Any, attn_mask: Any = None, **options: Any) -> bool:
    if not query.is_cuda:
        return True
    flags = options.get("dropout_p", 0.0), options.get("is_causal", False), options.get("enable_gqa", False)
    call = torch.backends.cuda.SDPAParams(query, key, value, attn_mask, *flags)
    return bool(getattr(torch.backends.cuda, f"can_use_{kernel}_attention")(call))
