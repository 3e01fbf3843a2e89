"""The promise of decoding under options: scores, choices and lengths are as the options define them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from inferdiff.checks.judge import Judge
from inferdiff.checks.promises import promise_of
from inferdiff.core.calls import DecodeWithOptions, SearchWithOptions
from inferdiff.core.compared import Against, Aspect
from inferdiff.core.errors import Finding, NotRun
from inferdiff.core.sampler import CUTS, Drawn, Rules, Sampler
from inferdiff.core.words import plural
from inferdiff.judge import calibration
from inferdiff.judge.processors import processed
from inferdiff.models.chat_spec import stated_settings
from inferdiff.models.text import Text

_BANNED = -1e4
"""All scores below this mean the same: the token cannot be picked."""


@promise_of(DecodeWithOptions)
def options_are_applied(judge: Judge, call: DecodeWithOptions, sequences: Sequence[Drawn]) -> None:
    subject = judge.subject
    evidence = judge.evidence
    checkpoint = subject.sources.checkpoint
    for sequence in sequences:
        try:
            if call.stop:
                [stop] = call.stop.strings
                if _stops_at(stop, sequence, subject.text, is_padded=len(call.prompts) > 1):
                    evidence.record(Aspect.REPLIES, Against.REQUEST)
                    evidence.summary = "Generation ends with the token that completes a stop string."
            elif not _ends_its_prompt_with_padding(sequence):
                options = call.options or _own_options_for(sequence, checkpoint.generation if checkpoint else {})
                length = _follows(options, sequence, is_a_beam=isinstance(call, SearchWithOptions))
                evidence.record(Aspect.SAMPLER, Against.REQUEST, length)
                positions = plural(evidence.positions, "position")
                evidence.summary = f"At {positions}, the scores are as the options define them."
        except Finding as finding:
            finding.origin = subject.recorder.origin_of(sequence)
            lengths = [len(prompt) for prompt in call.prompts]
            finding.details["call"] = f"{finding.origin.call.settings} on prompts of {lengths} tokens"
            finding.details["prompt"] = subject.text.decode(sequence.prompt)
            finding.details["output"] = subject.text.decode(_until_its_end(sequence).tokens)
            raise
    if not evidence.compared and call.stop:
        raise NotRun("no output reached its stop string")


def own_options(generation: Mapping[str, Any]) -> dict[str, Any]:
    """The penalties, bans and forced tokens that a generation_config.json sets, by their names in ``Sampler``."""
    stated = {name: value for name, value in stated_settings(generation).items() if name not in CUTS}
    return Sampler(**stated).chosen()


def _own_options_for(sequence: Drawn, generation: Mapping[str, Any]) -> Sampler:
    """The options of a generation_config.json. Its ``min_length`` counts the prompt, so it differs by sequence."""
    min_new_tokens = generation.get("min_new_tokens")
    if min_new_tokens is None:
        min_new_tokens = max(0, (generation.get("min_length") or 0) - len(sequence.prompt))
    return replace(Sampler(**own_options(generation)), temperature=0, min_new_tokens=min_new_tokens)


def _ends_its_prompt_with_padding(sequence: Drawn) -> bool:
    """transformers takes such a token for the batch's padding, and no real prompt ends with one."""
    return len(sequence.prompt) > 1 and sequence.prompt[-1] == sequence.padding


def _end_tokens(sequence: Drawn) -> set[int | None]:
    """A real output ends before it holds a pad token, which transformers would take for the batch's padding."""
    return {*sequence.end_tokens, sequence.padding}


def _until_its_end(sequence: Drawn) -> Drawn:
    """The sequence without the padding that follows its first end token."""
    assert sequence.processed is not None
    ends = _end_tokens(sequence)
    end = next((position + 1 for position, token in enumerate(sequence.tokens) if token in ends), None)
    return replace(
        sequence, tokens=sequence.tokens[:end], logits=sequence.logits[:end], processed=sequence.processed[:end]
    )


def _follows(options: Sampler, padded_sequence: Drawn, *, is_a_beam: bool) -> int:
    """Raises a finding unless scores, choices and length follow the options. Returns how many tokens it compared."""
    sequence = _until_its_end(padded_sequence)
    assert sequence.processed is not None
    under = f"Under {replace(options, temperature=1.0)}"
    expected = processed(sequence.logits, sequence, options, Rules())
    actual = np.maximum(sequence.processed, _BANNED)

    agrees = np.abs(np.maximum(expected, _BANNED) - actual) <= calibration.OWN_SCORES
    if not agrees.all():
        position, token = np.argwhere(~agrees)[0].tolist()
        finding = Finding(
            "processor",
            f"{under}, id {token} scores {sequence.processed[position, token]:.4g} at token {position + 1}. "
            f"Its logit is {sequence.logits[position, token]:.4g}, so it should score {expected[position, token]:.4g}.",
        )
        finding.tags |= options.chosen().keys() - {"temperature"}
        if token not in (*sequence.prompt, *sequence.tokens[:position]):
            finding.tags.add("unseen-token")
        raise finding

    length = len(sequence.tokens)
    lowest_choice = _BANNED + 1 if is_a_beam else actual.max(axis=-1)  # a beam may take any token that is not banned
    wrong_choices = np.flatnonzero(actual[range(length), sequence.tokens] < lowest_choice)
    if wrong_choices.size:
        raise Finding("processor", f"{under}, token {wrong_choices[0] + 1} is not the best that is allowed.")

    has_ended = length > 0 and sequence.tokens[-1] in _end_tokens(sequence)
    if length > sequence.longest or (length < sequence.longest and not has_ended):
        raise Finding("length", f"{under}, there are {length} tokens, not {sequence.longest}.")
    return length


def _stops_at(stop: str, sequence: Drawn, text: Text, *, is_padded: bool) -> bool:
    """Whether the sequence reaches the stop string. Raises a finding if it ends before that, or goes on after it."""
    if not sequence.end_tokens:
        raise NotRun("without an end token, transformers pads no row that has stopped")
    tokens = sequence.tokens
    tail = sequence.prompt[-len(stop) :]
    last_match = [text.decode((*tail, *tokens[:count])).rfind(stop) for count in range(len(tokens) + 1)]
    end = next((count for count, match in enumerate(last_match) if match > last_match[0]), None)
    if end is None:
        if len(tokens) < sequence.longest and not set(sequence.end_tokens) & set(tokens):
            raise Finding("stop", f"Generation ends at token {len(tokens)}, before {stop!r}.")
        return False
    allowed_after_it = 1 if is_padded else 0  # the padding is one token, however often it is repeated
    if len(set(tokens[end:])) > allowed_after_it:
        reason = f"Token {end} completes the stop string {stop!r}, and generation goes on to {len(tokens)}."
        raise Finding("stop", reason)
    return True
