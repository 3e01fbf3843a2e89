"""The inputs that checks ask for. Every value is plain JSON data, so that a finding can store and replay it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import hypothesis
from hypothesis import strategies as st

from inferdiff.inputs.tokens import CORPUS_LENGTH, Inputs

T = TypeVar("T")
LONG = 275
"""Past the blocks in which servers cache a prefix, and no multiple of one."""


@dataclass(frozen=True)
class Draw:
    """The values that one argument of a check takes, for the model that ``Inputs`` describes."""

    fixed: Callable[[Inputs], Sequence[Any]]
    """Values that always run. With a handful of cases, chance alone would miss what the check exists for."""
    strategy: Callable[[Inputs], st.SearchStrategy[Any]] | None = None
    """For further cases, and for shrinking. Without one, the check runs only its fixed cases."""


def drawing_only(count: int, **more: Any) -> hypothesis.settings:
    """Settings under which Hypothesis draws and does not shrink.

    Its shrinking knows no budget, and cannot start from a fixed case or a user's prompt.
    """
    return hypothesis.settings(
        max_examples=count,
        deadline=None,
        database=None,
        derandomize=False,
        phases=(hypothesis.Phase.generate,),
        suppress_health_check=list(hypothesis.HealthCheck),
        verbosity=hypothesis.Verbosity.quiet,
        **more,
    )


def drawn(strategy: st.SearchStrategy[T], count: int, seed: int | str) -> list[T]:
    """Up to ``count`` values of a strategy, which the seed decides."""
    values: list[T] = []

    def keep(value: T) -> None:
        values.append(value)

    if count:
        test = drawing_only(count)(hypothesis.given(strategy)(keep))
        hypothesis.seed(seed)(test)()
    return values


def simplest(strategy: st.SearchStrategy[T]) -> T:
    return hypothesis.find(strategy, lambda _: True, settings=drawing_only(1))


def tokens_fit(value: Any, inputs: Inputs) -> bool:
    """Whether the model can take each list of token ids in a stored value."""
    if not isinstance(value, list):
        return True
    if value and all(isinstance(row, list) for row in value):
        return all(tokens_fit(row, inputs) for row in value)
    size = inputs.info.source_vocabulary or inputs.info.vocabulary
    are_known = all(type(token) is int and 0 <= token < size for token in value)
    return are_known and 0 < len(value) <= inputs.context - inputs.new_tokens


def _stretches(inputs: Inputs, lengths: st.SearchStrategy[int]) -> st.SearchStrategy[list[int]]:
    """Prompts of these lengths, from any place in the corpus."""
    return st.builds(inputs.prompt, lengths, st.integers(0, CORPUS_LENGTH))


def _prompts(inputs: Inputs, shortest: int = 1) -> st.SearchStrategy[list[int]]:
    return _stretches(inputs, st.integers(min(shortest, inputs.prompt_length), inputs.prompt_length))


def _typical(inputs: Inputs) -> list[int]:
    return inputs.prompt(min(13, inputs.prompt_length))  # longer than a tiny window, and no multiple of a chunk


def prompts(shortest: int = 1) -> Draw:
    return Draw(lambda inputs: [_typical(inputs)], lambda inputs: _prompts(inputs, shortest))


def typical_prompts() -> Draw:
    """One prompt of the typical length for each search that the profile makes."""

    def fixed(inputs: Inputs) -> list[list[int]]:
        return [inputs.prompt(len(_typical(inputs)), 50 * index) for index in range(inputs.effort.searches)]

    return Draw(fixed)


def _rows(inputs: Inputs, count: int) -> list[list[int]]:
    """Prompts of different lengths, the longest not first. The fourth has end and pad tokens within it."""
    rows = [inputs.prompt(2, 100), _typical(inputs), inputs.prompt(min(6, inputs.prompt_length), 200)]
    rows.append([*inputs.prompt(2, 600), *inputs.separators, *inputs.tokens(2, 700)])
    rows += [inputs.prompt(2 + 3 * row % (len(rows[1]) - 1), 200 * row) for row in range(4, count)]
    return rows[:count]


def _batches(fewest: int, most: int | None = None) -> Callable[[Inputs], st.SearchStrategy[list[list[int]]]]:
    return lambda inputs: st.lists(_prompts(inputs), min_size=fewest, max_size=most or inputs.effort.batch)


def batches(fewest: int) -> Draw:
    return Draw(lambda inputs: [_rows(inputs, 3)], _batches(fewest))


def tall_batches() -> Draw:
    """Batches, of which the fixed one reaches rows that a kernel leaves to its second tile."""
    return Draw(lambda inputs: [_rows(inputs, inputs.effort.rows)], _batches(2))


def paged_batches() -> Draw:
    """A batch with more rows than run at once. Two are longer than a page of the cache, and start alike."""

    def fixed(inputs: Inputs) -> list[list[list[int]]]:
        long = inputs.prompt(min(45, inputs.longest // 2), 800)
        return [[*_rows(inputs, 3), long, [*long[:-5], *inputs.tokens(3, 300)]]]

    return Draw(fixed)


def searched_batches() -> Draw:
    """Batches for beam search. With two prompts, a beam can be taken for one of the other prompt."""
    return Draw(lambda inputs: [_rows(inputs, 3)[1 : 1 + inputs.effort.searches]], _batches(1, 2))


def natural_prompts() -> Draw:
    """The user's prompts, or the packaged ones, and long stretches of text under the nightly profile."""

    def fixed(inputs: Inputs) -> list[list[int]]:
        chosen = inputs.natural if inputs.has_own_prompts else inputs.natural[: inputs.effort.packaged_prompts]
        room = inputs.longest - inputs.new_tokens
        return chosen + [inputs.prompt(min(length, room)) for length in inputs.effort.long_prompts]

    return Draw(fixed)


def ladder_prompts() -> Draw:
    """The first natural prompts. The engine copies a prompt for each of 100 beams, so only its end is kept."""
    return Draw(
        lambda inputs: [prompt[-inputs.effort.ladder_prompt :] for prompt in inputs.natural[: inputs.effort.ladders]]
    )


def _blocks(inputs: Inputs) -> list[int]:
    """The block sizes of attention kernels that fit into the model's context."""
    fitting = [size for size in inputs.effort.block_sizes if size + inputs.new_tokens < inputs.longest]
    return fitting or [inputs.longest // 2]


def around_blocks() -> Draw:
    """Sequences one token short of, as long as, and one token past the block sizes of attention kernels."""

    def fixed(inputs: Inputs) -> list[list[int]]:
        sizes = _blocks(inputs)
        return [inputs.prompt(length) for length in (sizes[0] - 1, *sizes[:-1], sizes[-1] + 1)]

    def strategy(inputs: Inputs) -> st.SearchStrategy[list[int]]:
        near = [size + step for size in _blocks(inputs) for step in (-1, 0, 1)]
        return _stretches(inputs, st.sampled_from([2, inputs.prompt_length // 2, *near]))

    return Draw(fixed, strategy)


def before_blocks() -> Draw:
    """Prompts from which decoding crosses a block size."""

    def lengths(inputs: Inputs) -> list[int]:
        return [max(1, size - inputs.new_tokens // 2) for size in _blocks(inputs)]

    return Draw(
        lambda inputs: [inputs.prompt(length) for length in sorted({lengths(inputs)[0], lengths(inputs)[-1]})],
        lambda inputs: _stretches(inputs, st.sampled_from([1, *lengths(inputs)])),
    )


def passages() -> Draw:
    """Prompts so long that a wrong position shows, and that an engine takes its path for large batches."""

    def longest(inputs: Inputs) -> int:
        return min(256, inputs.longest)

    return Draw(
        lambda inputs: [inputs.prompt(longest(inputs))],
        lambda inputs: _stretches(inputs, st.integers(min(8, longest(inputs)), longest(inputs))),
    )


def _long_length(inputs: Inputs) -> int:
    """The length of a long prompt, which leaves room for an output."""
    return max(1, min(LONG, inputs.longest - 2 * inputs.new_tokens - inputs.prompt_length))


def long_prompts() -> Draw:
    return Draw(
        lambda inputs: [inputs.prompt(_long_length(inputs))],
        lambda inputs: _stretches(inputs, st.integers(min(33, _long_length(inputs)), _long_length(inputs))),
    )


def copying_prompts() -> Draw:
    """A passage, much other text, and the passage's start again. To go on, a model must look all the way back."""

    def fixed(inputs: Inputs) -> list[list[int]]:
        longest = min(inputs.longest, max(inputs.info.most_keys or inputs.longest, 8 * inputs.new_tokens))
        length = min(inputs.effort.long_context, longest - 2 * inputs.new_tokens)
        passage = inputs.prompt(max(2, min(64, length // 4)), 1500)
        again = passage[1 : 1 + len(passage) // 2]
        return [[*passage, *inputs.tokens(length - len(passage) - len(again), 1600), *again]]

    return Draw(fixed)


def crowds() -> Draw:
    """Prompts to send at once. One is long, so that a server reads it while it decodes the others."""
    return Draw(
        lambda inputs: [[*_rows(inputs, inputs.effort.rows), inputs.prompt(_long_length(inputs) // 2 + 1, 800)]],
        _batches(2),
    )


def streamed_prompts() -> Draw:
    """The ends of natural prompts: their scripts have characters of several tokens, which a stream must join."""

    def fixed(inputs: Inputs) -> list[list[int]]:
        return [prompt[-_long_length(inputs) :] for prompt in inputs.natural[:8]]

    return Draw(fixed, _prompts)


def widths() -> Draw:
    return Draw(lambda inputs: [min(4, inputs.effort.width)], lambda inputs: st.integers(2, inputs.effort.width))


def integers(least: int, most: int, *, fixed: Sequence[int]) -> Draw:
    return Draw(lambda inputs: fixed, lambda inputs: st.integers(least, most))


def choices(*values: Any, fixed: Sequence[Any]) -> Draw:
    """One of these values. The first is the plainest, and shrinking moves towards it."""
    return Draw(lambda inputs: fixed, lambda inputs: st.sampled_from(values))


def last_if_lean(draw: Draw) -> Draw:
    """Under a lean effort, keeps only the last fixed value. That one must take every path that the others take."""

    def fixed(inputs: Inputs) -> Sequence[Any]:
        values = draw.fixed(inputs)
        return values[-1:] if inputs.effort.lean else values

    return Draw(fixed, draw.strategy)


def length_penalties(*, fixed: Sequence[float]) -> Draw:
    return choices(1.0, 0.0, 0.6, 2.0, -1.0, fixed=fixed)
