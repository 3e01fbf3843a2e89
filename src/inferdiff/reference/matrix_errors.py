"""The error of one stored tensor, beside what rounding to nearest would make it. It takes a few rows at a time."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from inferdiff.core.trace import FLOAT_RANGES
from inferdiff.judge.calibration import FLOAT_TENSOR_ERROR
from inferdiff.models.stored_weights import Grid
from inferdiff.models.weight_source import pieces_of

_MEAN_STEP = 0.74
"""Between two powers of two, a float's step is this share of its value over two to the bits of its mantissa."""
_BY_TWOS = 1.5
"""How much coarser the levels are, on average, under a scale that must be a power of two."""
_TINY = 1e-24
"""Keeps an expected error from being zero."""

Rows = Callable[[slice], torch.Tensor]
"""Gives some rows of a tensor, in float32."""


class SquaredError(NamedTuple):
    actual: float
    expected: float
    """What rounding to nearest would make it."""


class MatrixErrors(NamedTuple):
    of_weights: SquaredError
    of_outputs: SquaredError | None
    """The error of its products with given inputs, if it is quantized."""
    worst_row: float
    """The multiple of the worst row. That of one token is lost in the error of a whole vocabulary."""


def matrix_errors(
    original: Rows, held: Rows, shape: Sequence[int], grid: Grid | None, inputs: torch.Tensor | None = None
) -> MatrixErrors:
    """Compare two tensors of this shape. ``inputs`` have a row for each token."""
    pieces = pieces_of(shape)
    extremes = None
    if grid and grid.group == 0 and len(pieces) > 1:
        extremes = torch.stack([extreme for rows in pieces for extreme in original(rows).aminmax()])
    actual, expected = [], []  # for each row
    actual_in_outputs = expected_in_outputs = 0.0
    for rows in pieces:
        true = _as_matrix(original(rows))
        error = _as_matrix(held(rows)).to(true) - true
        actual.append(error.square().sum(1).nan_to_num(torch.inf))
        variances = steps(true, grid, extremes).square() / 12 if grid else (FLOAT_TENSOR_ERROR * true).square()
        expected.append(variances.sum(1))
        if grid and inputs is not None:
            actual_in_outputs += _total((inputs @ error.T).square())
            expected_in_outputs += float((variances.sum(0) * inputs.square().sum(0)).sum())
    of_rows = torch.cat(actual)
    expected_of_rows = torch.cat(expected)
    in_all = expected_of_rows.sum()
    if not grid:
        in_all = (in_all.sqrt() + 1e-6).square()
        expected_of_rows = (expected_of_rows.sqrt() + 1e-6).square()
    worst = (of_rows / (expected_of_rows.clamp(min=expected_of_rows.mean()) + _TINY)).max()
    of_outputs = SquaredError(actual_in_outputs, expected_in_outputs + _TINY) if grid and inputs is not None else None
    return MatrixErrors(SquaredError(_total(of_rows), float(in_all) + _TINY), of_outputs, math.sqrt(float(worst)))


def _as_matrix(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.flatten(1) if tensor.ndim > 1 else tensor.reshape(-1, 1)


def _total(squares: torch.Tensor) -> float:
    return float(squares.sum().nan_to_num(torch.inf))


def steps(weight: torch.Tensor, grid: Grid, extremes: torch.Tensor | None = None) -> torch.Tensor:
    """The distance between two levels of the grid, for each weight.

    If ``weight`` is a part of a matrix with one scale, ``extremes`` has the least and the greatest of the whole.
    """
    if grid.group == 0:
        spans = _spans((weight if extremes is None else extremes).flatten(), grid).expand_as(weight)
    else:
        size = grid.group if grid.group > 0 else weight.shape[1]
        groups = torch.nn.functional.pad(weight, (0, -weight.shape[1] % size)).unflatten(1, (-1, size))
        spans = _spans(groups, grid).repeat_interleave(size, dim=1)[:, : weight.shape[1]]
    if not grid.mantissa:
        return spans / ((1 << grid.bits) - 1)
    least, most = FLOAT_RANGES[grid.mantissa]
    smallest = spans / 2 / most * least * (_BY_TWOS if grid.scales_by_twos else 1)
    return torch.maximum(_MEAN_STEP * weight.abs(), smallest) / (1 << grid.mantissa)


def _spans(groups: torch.Tensor, grid: Grid) -> torch.Tensor:
    """The range that the levels of each group cover. The last axis has a group's weights."""
    if grid.symmetric:
        return 2 * groups.abs().amax(-1)
    return groups.amax(-1).clamp(min=0) - groups.amin(-1).clamp(max=0)
