"""Differential correctness tests for language-model inference.

The public interface is what this module and ``inferdiff.adapter`` export, the ``inferdiff`` command, the pytest options
and the stored formats. Every other submodule is private.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from inferdiff.adapter import Output
from inferdiff.agreement import Agreement, Loss, NotCompared

if TYPE_CHECKING:
    import pandas as pd
    import torch
    from numpy.typing import ArrayLike

__version__ = "0.1.0"
__all__ = [
    "Agreement",
    "Loss",
    "NotCompared",
    "Output",
    "__version__",
    "assert_agree",
    "load_results",
    "measure_loss",
    "replay",
]

_Words = Sequence[str | os.PathLike[str]]
_NEW_TOKENS = 16


def assert_agree(
    reference: torch.nn.Module | str | os.PathLike[str] | None,
    candidate: torch.nn.Module | str | os.PathLike[str] | Callable[[list[int]], object] | _Words,
    *,
    prompts: Iterable[str | Sequence[Mapping[str, str]] | ArrayLike] | None = None,
    tokenizer: Any = None,
    new_tokens: int = _NEW_TOKENS,
    dtype: str | torch.dtype | None = None,
    options: _Words = (),
) -> Agreement:
    """Assert that a second way of running a model differs from a plain pass by no more than rounding.

    ``reference`` is a model of transformers, its folder or its hub id. ``candidate`` is another such model, a converted
    file, or a function from one prompt's token ids to a row of logits for each, or to an ``Output``.

    Each of ``prompts`` is a text, a list of chat messages or a list of token ids. ``tokenizer`` replaces the one beside
    the reference. A model or a file generates ``new_tokens`` after each prompt. ``dtype`` is what the candidate
    computes in: by default a loaded model's own, for a function a loaded reference's, and otherwise float32.

    The candidate may also be a server: its URL, or its launch command as a list of words. It then gets the checks of
    ``inferdiff check``, with the flags in ``options``. With ``None`` as the reference, inferdiff chooses one.

    Raises AssertionError if the two differ, ``NotCompared`` if too little could be compared, and ValueError or
    TypeError for bad input.
    """
    __tracebackhide__ = True
    from inferdiff.api.kinds import is_a_server

    if is_a_server(candidate):
        from inferdiff.api.servers import check

        if tokenizer is not None or new_tokens != _NEW_TOKENS:
            raise ValueError("The checks of a server take no tokenizer and no new_tokens.")
        outcome = check(reference, candidate, prompts, dtype, options)
    elif reference is None or options:
        raise TypeError(
            "Only a server takes options, or None as its reference. A server is a URL, or a command as a list of words."
        )
    else:
        from inferdiff.api.comparing import compare

        outcome = compare(reference, candidate, prompts, tokenizer, new_tokens, dtype)
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


def measure_loss(
    reference: torch.nn.Module | str | os.PathLike[str],
    candidate: torch.nn.Module | Callable[[list[int]], object],
    *,
    texts: Iterable[str | ArrayLike] | None = None,
    tokenizer: Any = None,
    windows: int = 12,
) -> Loss:
    """Measure what any loaded model, or a function from token ids to logits, loses against its original.

    Each of ``texts`` is a text or a list of token ids, and the default is Python's standard library. They are cut into
    at most ``windows`` windows of 512 tokens, and the second half of each is scored. It does not tell loss from a bug.
    """
    __tracebackhide__ = True
    from inferdiff.api.loss import measure

    outcome = measure(reference, candidate, texts, tokenizer, windows)
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


def load_results(path: str | os.PathLike[str], *more: str | os.PathLike[str]) -> pd.DataFrame:
    """One row for each result in these output folders or ``results.jsonl`` files.

    The columns are a result's fields, with ``run`` spread into ``run_id``, ``started``, ``profile``, ``seed`` and
    ``environment``; ``multiple``, the largest of ``multiples``; and ``source``, the path that the row came from.
    Raises ValueError for what cannot be read.
    """
    from inferdiff.report import frame

    return frame.load(map(Path, (path, *more)))


def replay(finding: Mapping[str, Any], command: Sequence[str] = ()) -> int:
    """Run one check again on the input that a finding stored, and print the verdict.

    ``finding`` is a parsed line of ``results.jsonl``. Returns 1 while the finding is there, 0 once the input passes,
    and 2 if it cannot run. A finding of a launch command starts that command, or else the words of ``command``.
    """
    from inferdiff import cli

    return cli.replay(finding, command)
