"""The noise floor: how far rounding alone moves this model's scores on this input."""

from __future__ import annotations

from dataclasses import astuple, dataclass

import numpy as np

from inferdiff.core.errors import Breach
from inferdiff.core.trace import INTEGERS, SCALED_FLOATS, Floats, Ints, Precision, Rescored
from inferdiff.judge import calibration

EPSILON = {"float32": 2.0**-23, "float16": 2.0**-10, "bfloat16": 2.0**-7, "float8": 2.0**-3}
EPSILON |= {name: 1 / largest for name, (largest, _) in INTEGERS.items()}
EPSILON |= {name: 2.0**-mantissa for name, (mantissa, _) in SCALED_FLOATS.items()}


@dataclass(frozen=True, eq=False)
class Floor:
    """The noise floors at each position. None is below the median position's, or below one unit in the last place."""

    logits: Floats
    """The floor of the whole row of logits."""
    token: Floats
    """The floor of one likely token's score, relative to the others."""
    softmax: Floats
    """The floor of the normaliser that turns logits into log-probabilities. As a bias, it adds up along a sequence."""
    precision: Precision

    def limit(self, kind: str) -> float:
        """The largest multiple of the floor that rounding explains."""
        fine, coarse = calibration.LIMITS[kind]
        return fine if self.is_fine else coarse

    @property
    def is_fine(self) -> bool:
        """Whether the whole path is in float32."""
        return is_fine(self.precision)

    @property
    def logprob(self) -> Floats:
        return self.token + self.softmax

    def of_sum(self, total: float) -> float:
        """The floor of the summed log-probability ``total``, which engines add up in float32."""
        independent = np.square(self.token) + (EPSILON["float32"] * total / 2) ** 2
        repeated = calibration.REPEATED_SHARE * self.token + self.softmax
        return float(np.sqrt(independent.sum()) + repeated.sum())


def log_softmax(logits: Floats) -> Floats:
    shifted: Floats = np.subtract(logits, logits.max(axis=-1, keepdims=True), dtype=np.float64)
    shifted -= np.log(np.exp(shifted).sum(axis=-1, keepdims=True))
    return shifted


def distance(logits: Floats, truth: Floats) -> Floats:
    """The RMS of the centred difference in each row. Softmax ignores a shift of the whole row, so this does too.

    Entries that the model itself masks out are left out. Any other entry that is not finite makes the row infinite.
    """
    with np.errstate(invalid="ignore", over="ignore"):
        differences = np.subtract(logits, truth, dtype=np.float64)
        masked = _masked(truth)
        if masked.any():
            errors = np.std(differences, axis=-1, where=~(masked & _masked(logits)))
        else:  # the same, several times faster
            differences -= differences.mean(axis=-1, keepdims=True)
            errors = np.sqrt(np.square(differences, out=differences).mean(axis=-1))
    distances: Floats = np.where(np.isfinite(errors), errors, np.inf)
    return distances


def measure_floor(rescored: Rescored) -> Floor:
    """The floor at each position, from the distance between the reference's two passes."""
    truth = rescored.truth
    row_blocks = blocks(np.arange(len(truth)), truth.shape[-1])
    parts = [_row_errors(truth[rows], rescored.plain[rows]) for rows in row_blocks]
    whole, likely, size = map(np.concatenate, zip(*parts, strict=True))
    dtype = rescored.precision.weights
    # Engines often report log-probabilities, in float32. Those can be larger than the logits that they come from.
    reported = _ulp(truth.max(axis=-1) + np.log(truth.shape[-1]), "float32")
    return Floor(
        logits=_at_least_the_median(whole, np.maximum(_ulp(size, dtype), reported / 2)),
        token=_at_least_the_median(
            np.maximum(likely, whole),
            np.maximum(_ulp(truth.max(axis=-1), dtype), reported),
        ),
        softmax=_at_least_the_median(rescored.softmax_error, np.zeros(1)),
        precision=rescored.precision,
    )


def blocks(rows: Ints, width: int) -> list[Ints]:
    """Split row numbers into blocks. A few rows of a large vocabulary at a time stay in the processor's cache."""
    return np.array_split(rows, max(1, min(len(rows), len(rows) * width // 200_000)))


def _row_errors(truth: Floats, plain: Floats) -> tuple[Floats, Floats, Floats]:
    """For each row: the error over all tokens, the error over the likely ones, and the size of the logits."""
    count = min(calibration.LIKELY_TOKENS, truth.shape[-1])
    likely = np.argpartition(truth, -count, axis=-1)[:, -count:]
    likely_truth = np.take_along_axis(truth, likely, axis=-1)
    likely_plain = np.take_along_axis(plain, likely, axis=-1)
    return distance(plain, truth), distance(likely_plain, likely_truth), _size(truth)


def unexplained(rescored: Rescored, floor: Floor) -> Breach | str | None:
    """Why the floor is more than rounding, if it is. Nothing can be judged against such a floor."""
    dtype = rescored.precision.weights
    if not np.isfinite(rescored.truth.max(axis=-1)).all():
        return Breach("not-finite", "The model's logits are not finite, even in higher precision.")
    if not np.isfinite(floor.logits).all():
        return Breach(
            "not-finite",
            f"The model's logits are not finite in {dtype}, even in an eager pass. In higher precision they are.",
        )
    share = float(np.median(floor.logits / np.maximum(_size(rescored.truth), 1.0)))
    if share > _largest_share(rescored):
        return (
            f"With eager attention and no KV cache, {dtype} moves the logits by {share:.2g} of their size, "
            f"which is more than rounding to {dtype} explains."
        )
    return None


def largest_rounding_error(rescored: Rescored) -> float:
    """The largest error of a typical row of logits that ``unexplained`` still takes for rounding."""
    return _largest_share(rescored) * float(np.median(np.maximum(_size(rescored.truth), 1.0)))


def _largest_share(rescored: Rescored) -> float:
    explained = coarsest(rescored.precision) * (calibration.FLOOR_ULPS + rescored.length)
    return min(explained, calibration.FLOOR_SHARE)


def _masked(logits: Floats) -> np.typing.NDArray[np.bool_]:
    return logits < -1e4


def _size(logits: Floats) -> Floats:
    """The RMS of each row, with masked entries counted as zero."""
    masked = _masked(logits)
    unmasked = np.where(masked, 0, logits) if masked.any() else logits
    size: Floats = np.sqrt(np.mean(np.square(unmasked), axis=-1))
    return size


def _ulp(values: Floats, dtype: str) -> Floats:
    """One unit in the last place of each value."""
    with np.errstate(divide="ignore", invalid="ignore"):
        ulp: Floats = EPSILON[dtype] * 2.0 ** np.floor(np.log2(np.abs(values)))
    return ulp


def _at_least_the_median(errors: Floats, least: Floats) -> Floats:
    pooled: Floats = np.maximum(np.maximum(errors, np.median(errors)), least)
    return pooled


def is_fine(precision: Precision) -> bool:
    return coarsest(precision) == EPSILON["float32"]


def coarsest(precision: Precision) -> float:
    """The epsilon of the coarsest format on a path."""
    return max(EPSILON[name] for name in astuple(precision))
