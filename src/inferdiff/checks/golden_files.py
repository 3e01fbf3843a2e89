"""The stored form of a golden: one JSON file for each model and dtype."""

from __future__ import annotations

import json
import os
import re
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from inferdiff.core.documents import parse
from inferdiff.core.errors import UsageError, first_line

if TYPE_CHECKING:
    from inferdiff.models.files import ModelFiles

FORMAT = 2


@dataclass(frozen=True)
class Pinned:
    """One prompt's greedy tokens. The other lists have one entry for each token."""

    prompt: list[int]
    tokens: list[int]
    top_tokens: list[list[int]]
    top_logprobs: list[list[float]]
    """They are the truth's, so they hold on any device."""
    floor: list[float]
    text: dict[str, Any] | None = None
    """The prompt's ``content`` and ``tools``, and the ``ids`` that the engine's own tokenizer made of them."""


@dataclass(frozen=True)
class Golden:
    model: str
    dtype: str
    device: str
    weights: str
    environment: dict[str, str]
    cases: list[Pinned]
    format: int = FORMAT
    """In format 1 the environment is the run's, also where the engine ran under ``--python``."""


def file_name(files: ModelFiles, dtype: str) -> str:
    """The name of a model's golden. A folder goes by its last name, so its goldens are found after it has moved."""
    is_folder = not files.on_hub and not files.name.startswith("tiny:")
    name = files.folder.resolve().name if is_folder else files.name
    return re.sub(r"[^\w.@-]+", "--", name) + f".{dtype}.json"


def read_golden(path: Path) -> Golden:
    try:
        stored = parse(path.read_text(encoding="utf-8-sig"))
        version = stored["format"]
        if version > FORMAT:
            raise UsageError(f"{path} has format {version}; this inferdiff reads up to {FORMAT}. Upgrade it.")
        golden = Golden(**stored | {"cases": [Pinned(**case) for case in stored["cases"]]})
        if not golden.cases or not all(map(_is_whole, golden.cases)):
            raise ValueError("its cases are incomplete")
    except (OSError, ValueError, TypeError, KeyError, AttributeError) as error:
        raise UsageError(
            f"Cannot read the golden {path} ({first_line(error)}). Restore it, or delete it and record it again."
        ) from error
    return golden


def _is_whole(case: Pinned) -> bool:
    ids = np.array(case.top_tokens, dtype=float)
    logprobs = np.array(case.top_logprobs, dtype=float)
    floor = np.array(case.floor, dtype=float)
    has_each_step = ids.ndim == 2 and ids.shape == logprobs.shape and floor.shape == (len(ids),) == (len(case.tokens),)
    has_a_whole_text = case.text is None or case.text.keys() == {"content", "tools", "ids"}
    if not (case.prompt and has_each_step and has_a_whole_text):
        return False
    return bool(np.isfinite(logprobs).all() and np.isfinite(floor).all() and floor.min() > 0)


def write_golden(golden: Golden, path: Path) -> None:
    stored = asdict(golden)
    cases = ",\n".join(f"    {json.dumps(case)}" for case in stored.pop("cases"))  # one line each, for readable diffs
    head = json.dumps({"format": FORMAT, **stored}, indent=2).removesuffix("\n}")
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_text(f'{head},\n  "cases": [\n{cases}\n  ]\n}}\n', encoding="utf-8")
        draft.replace(path)
    except OSError as error:
        raise UsageError(f"Cannot write the golden {path}: {error.strerror}.") from error
