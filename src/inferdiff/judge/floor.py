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
    """One value for each position. None is below the median position's, or below one unit in the last place."""

    logits: Floats
    """Of the whole row of logits."""
    token: Floats
    """Of the score of one likely token, relative to the others."""
    softmax: Floats
    """Of the normaliser that turns logits into log-probabilities. It is a bias, so it adds up along a sequence."""
    precision: Precision

    def limit(self, kind: str) -> float:
        """The largest multiple of the floor that rounding explains."""
        fine, coarse = calibration.LIMITS[kind]
        return fine if self.is_fine else coarse

    @property
    def is_fine(self) -> bool:
        """Whether the whole path is in float32."""
        return coarsest(self.precision) == EPSILON["float32"]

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
        if (masked := _masked(truth)).any():
            errors = np.std(differences, axis=-1, where=~(masked & _masked(logits)))
        else:  # the same, several times faster
            differences -= differences.mean(axis=-1, keepdims=True)
            errors = np.sqrt(np.square(differences, out=differences).mean(axis=-1))
    result: Floats = np.where(np.isfinite(errors), errors, np.inf)
    return result


def measure_floor(rescored: Rescored) -> Floor:
    truth = rescored.truth
    parts = (_row_errors(truth[rows], rescored.plain[rows]) for rows in blocks(np.arange(len(truth)), truth.shape[-1]))
    whole, likely, size = map(np.concatenate, zip(*parts, strict=True))
    dtype = rescored.precision.weights
    # Engines often report log-probabilities, in float32. Those can be larger than the logits that they come from.
    reported = _ulp(truth.max(axis=-1) + np.log(truth.shape[-1]), "float32")
    return Floor(
        logits=_pooled(whole, np.maximum(_ulp(size, dtype), reported / 2)),
        token=_pooled(
            np.maximum(likely, whole),
            np.maximum(_ulp(truth.max(axis=-1), dtype), reported),
        ),
        softmax=_pooled(rescored.softmax_error, np.zeros(1)),
        precision=rescored.precision,
    )


def blocks(rows: Ints, width: int) -> list[Ints]:
    """Rows of a large vocabulary are worked on a few at a time, which then stay in the processor's cache."""
    return np.array_split(rows, max(1, min(len(rows), len(rows) * width // 200_000)))


def _row_errors(truth: Floats, plain: Floats) -> tuple[Floats, Floats, Floats]:
    """Over each whole row and over its likely tokens, and the row's size."""
    count = min(calibration.LIKELY_TOKENS, truth.shape[-1])
    likely = np.argpartition(truth, -count, axis=-1)[:, -count:]
    likely_truth, likely_plain = (np.take_along_axis(rows, likely, axis=-1) for rows in (truth, plain))
    return distance(plain, truth), distance(likely_plain, likely_truth), _size(truth)


def unexplained(rescored: Rescored, floor: Floor) -> Breach | str | None:
    """Why the floor is more than rounding, if it is. Nothing can be judged against such a floor."""
    dtype = rescored.precision.weights
    if not np.isfinite(rescored.truth.max(axis=-1)).all():
        return Breach("not-finite", "The model's logits are not finite, even in higher precision.")
    if not np.isfinite(floor.logits).all():
        said = f"The model's logits are not finite in {dtype}, even in an eager pass. In higher precision they are."
        return Breach("not-finite", said)
    share = float(np.median(floor.logits / np.maximum(_size(rescored.truth), 1.0)))
    explained = coarsest(rescored.precision) * (calibration.FLOOR_ULPS + rescored.length)
    if share > min(explained, calibration.FLOOR_SHARE):
        return (
            f"With eager attention and no KV cache, {dtype} moves the logits by {share:.2g} of their size, "
            f"which is more than rounding to {dtype} explains."
        )
    return None


def _masked(logits: Floats) -> np.typing.NDArray[np.bool_]:
    return logits < -1e4


def _size(logits: Floats) -> Floats:
    masked = _masked(logits)
    size: Floats = np.sqrt(np.mean(np.square(np.where(masked, 0, logits) if masked.any() else logits), axis=-1))
    return size


def _ulp(values: Floats, dtype: str) -> Floats:
    with np.errstate(divide="ignore", invalid="ignore"):
        ulp: Floats = EPSILON[dtype] * 2.0 ** np.floor(np.log2(np.abs(values)))
    return ulp


def _pooled(errors: Floats, least: Floats) -> Floats:
    pooled: Floats = np.maximum(np.maximum(errors, np.median(errors)), least)
    return pooled


def coarsest(precision: Precision) -> float:
    """The epsilon of the coarsest format on a path."""
    return max(EPSILON[name] for name in astuple(precision))
