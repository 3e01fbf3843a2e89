"""Some rows of a GGUF tensor as a tensor of torch, on any device."""

from __future__ import annotations

import gguf
import torch

from inferdiff.models.gguf.tensor import StoredTensor
from inferdiff.models.weight_source import ALL_ROWS

try:  # these give the gguf package's values, twice as fast on a CPU, and they also run on a GPU
    from transformers.integrations.gguf.dequant import GGML_BLOCK, dequantize
except ImportError:
    GGML_BLOCK = {}

_PLAIN_TYPES = {
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F64": torch.float64,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
}
_AT_ONCE_ON_A_CPU = 1 << 18
"""How many weights are dequantized in one piece. A piece is held several times, and should stay in the CPU's cache."""
_AT_ONCE_ON_A_GPU = 1 << 22


def read_rows(tensor: StoredTensor, rows: slice = ALL_ROWS, device: str = "cpu") -> torch.Tensor:
    """Consecutive ``rows`` of the first axis. Quantized values come in float32, and others as they are stored."""
    stored = torch.from_numpy(tensor.read_bytes(rows))
    plain_type = _PLAIN_TYPES.get(tensor.tensor_type.name)
    if not len(stored):
        return torch.empty((0, *tensor.shape[1:]), dtype=plain_type or torch.float32, device=device)
    flat = stored.view(plain_type).to(device) if plain_type else _dequantized(tensor, stored, device)
    values = flat[rows] if len(tensor.shape) == 1 else flat.view(-1, *tensor.shape[1:])
    if tensor.scale:
        scales = read_rows(tensor.scale, device=device).flatten()
        of_these_rows = scales if len(scales) == 1 else scales[rows]
        values *= of_these_rows.view(-1, *[1] * (values.ndim - 1))
    return values


def _dequantized(tensor: StoredTensor, stored: torch.Tensor, device: str) -> torch.Tensor:
    block_size, block_bytes = gguf.GGML_QUANT_SIZES[tensor.tensor_type]
    blocks = stored.view(-1, block_bytes)
    values = torch.empty((len(blocks), block_size), dtype=torch.float32, device=device)
    step = (_AT_ONCE_ON_A_CPU if values.device.type == "cpu" else _AT_ONCE_ON_A_GPU) // block_size
    for start in range(0, len(blocks), step):
        piece = blocks[start : start + step]
        if tensor.tensor_type in GGML_BLOCK:
            of_piece = dequantize(piece.to(device), int(tensor.tensor_type))
        else:
            of_piece = torch.from_numpy(tensor.dequantized(piece.numpy()))
        values[start : start + step].copy_(of_piece.view(-1, block_size))
    return values.view(-1)
