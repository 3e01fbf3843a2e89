"""Whether a server's model reads plain English as language.

It goes by ranks and not by perplexity: a chat model can be very sure of a wrong word, and still list the right one.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from inferdiff.checks import descriptions
from inferdiff.checks.itself.writing import Writer
from inferdiff.checks.judge import Judge
from inferdiff.checks.traffic import at_most
from inferdiff.core.calls import ChatSettings
from inferdiff.core.compared import Against, Aspect
from inferdiff.core.errors import Finding, NoOutput, NotRun
from inferdiff.core.listed_scores import scores_of
from inferdiff.core.prompt import ChatPrompt
from inferdiff.core.serving import Server
from inferdiff.core.trace import Greedy
from inferdiff.judge import sense

_UNSCORED = 16
_SCORED = 32
_FEWEST_PASSAGES = 2
_MOST_PASSAGES = 8
_SHOWN_TOKENS = 16
_REQUEST = ChatPrompt([{"role": "user", "content": "Write a few paragraphs in plain English, on any subjects."}])
LONGEST_OPENING = 128
"""About the most tokens that a chat template makes of that request."""
TRAFFIC = at_most(2 * _MOST_PASSAGES * (_SCORED + 1) + 2, tokens=LONGEST_OPENING + _UNSCORED + _SCORED)


@dataclass(frozen=True)
class Reading:
    """How well the model foresees the passages, after one way of opening the prompt."""

    opening: Sequence[int]
    manner: str
    foresight: sense.Foresight


def reads_as_language(judge: Judge, server: Server) -> None:
    """The next token of plain English is often among the model's likeliest, as raw text or as a chat's reply."""
    writer = Writer(judge.subject)
    readings = _readings(writer, server)
    judge.subject.memo.get(Reading, lambda: readings[-1])
    judge.evidence.record(Aspect.TOKENS, Against.SENSE, sum(reading.foresight.positions for reading in readings))
    shares = " and ".join(f"{reading.foresight} {reading.manner}" for reading in readings)
    sentence = f"The next token of plain English is {readings[0].foresight.place} at {shares}."
    if readings[-1].foresight.is_language:
        judge.evidence.summary = sentence
        return
    finding = Finding("language", f"{sentence} Any language model reaches {readings[0].foresight.least:.0%}.")
    finding.hint = "The fault shows in short, single requests. The model may be no model of English at all."
    prompt = [*writer.opening, *writer.start_of_a_text(0)[:_UNSCORED]]
    with contextlib.suppress(NotRun):
        [reply] = server.generate([prompt], Greedy(_SHOWN_TOKENS))
        descriptions.add_output(finding, writer.text, reply, None)
    raise finding


def opening_of_language(judge: Judge, writer: Writer, server: Server) -> Sequence[int]:
    """The tokens after which the model reads English as language. Raises ``NotRun`` if it never does."""
    reading = judge.subject.memo.get(Reading, lambda: _readings(writer, server)[-1])
    if not reading.foresight.is_language:
        raise NotRun("plain English already scores as noise, so this check would only repeat that finding")
    return reading.opening


def _readings(writer: Writer, server: Server) -> list[Reading]:
    """A reading for each opening, up to the first that gives language."""
    readings = []
    for opening, manner in _openings(writer, server):
        readings.append(Reading(opening, manner, _foresight(writer, server, opening)))
        if readings[-1].foresight.is_language:
            break
    return readings


def _openings(writer: Writer, server: Server) -> Iterator[tuple[Sequence[int], str]]:
    """Some chat models have unlearnt raw text. They get the passages as their own reply."""
    yield writer.opening, "as raw text"
    try:
        opening = _opening_of_a_reply(writer, server)
    except NotRun:
        return
    if opening:
        yield opening, "as the reply in a chat"


def _opening_of_a_reply(writer: Writer, server: Server) -> Sequence[int] | None:
    rendered = server.render_prompt(_REQUEST, ChatSettings(1))
    if rendered is None:
        response = server.chat(_REQUEST, ChatSettings(1)).response
        return None if server.info.takes_only_text else response.prompt_ids
    tokenized = None if server.info.takes_only_text else server.tokenize_prompt(rendered.value)
    return tokenized.value if tokenized else writer.text.encode_text(rendered.value)


def _foresight(writer: Writer, server: Server, opening: Sequence[int]) -> sense.Foresight:
    """Reads passages until the share leaves no doubt, or until there are enough to go by it."""
    foresight = sense.Foresight()
    for number in range(_MOST_PASSAGES):
        tokens = [*opening, *writer.start_of_a_text(number)[: _UNSCORED + _SCORED]]
        try:
            rows = scores_of(server.prefill(tokens, _SCORED + 1, None))[:-1]
        except NoOutput:  # each of its likeliest tokens ends the text, or is no character
            rows = [{} for _ in range(_SCORED)]
        foresight = foresight.after(tokens[-_SCORED:], rows)
        if number + 1 >= _FEWEST_PASSAGES and foresight.is_beyond_doubt:
            break
    return foresight
