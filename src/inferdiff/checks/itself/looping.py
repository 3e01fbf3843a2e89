"""Whether a server's output is stuck in repetition, beyond the loops that greedy decoding gives any small model."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

from inferdiff.checks import descriptions
from inferdiff.checks.itself import language
from inferdiff.checks.itself.writing import Writer
from inferdiff.checks.judge import Judge
from inferdiff.checks.traffic import at_most
from inferdiff.core.calls import ChatSettings
from inferdiff.core.compared import Against, Aspect
from inferdiff.core.errors import Finding, NoOutput, NotRun
from inferdiff.core.prompt import Prompt, TextPrompt, TokenPrompt
from inferdiff.core.serving import Reply, Server
from inferdiff.core.trace import Greedy
from inferdiff.judge import sense

_PROMPT = 20
_STEPS = 48
_SAMPLED_STEPS = 64
_FEWEST_PROMPTS = 3
_MOST_PROMPTS = 8
TRAFFIC = at_most(2 * _MOST_PROMPTS, tokens=language.LONGEST_OPENING + _PROMPT + _SAMPLED_STEPS) + language.TRAFFIC


def does_not_repeat_endlessly(judge: Judge, server: Server) -> None:
    """Fewer than half of the continuations of plain English are stuck. If the first few are not, that is enough."""
    evidence = judge.evidence
    writer = Writer(judge.subject)
    opening = language.opening_of_language(judge, writer, server)
    steps = min(_STEPS, server.info.traits.max_repeats or _STEPS)
    stuck: list[Reply] = []
    for number in range(_MOST_PROMPTS):
        with contextlib.suppress(NoOutput):
            [reply] = server.generate([[*opening, *writer.start_of_a_text(number)[:_PROMPT]]], Greedy(steps))
            evidence.cases += 1
            evidence.record(Aspect.TOKENS, Against.SENSE, len(reply.tokens))
            evidence.generations.append(descriptions.generation(writer.text, reply))
            if _is_stuck(writer, server, reply, seed=judge.subject.inputs.seed + number):
                stuck.append(reply)
        if evidence.cases >= _FEWEST_PROMPTS and not stuck:
            break
    sentence = f"Of {evidence.cases} continuations of plain English, {len(stuck) or 'none'} repeat without end."
    if 2 * len(stuck) < _MOST_PROMPTS:
        if stuck and 2 * len(stuck) >= evidence.cases:
            raise NotRun(f"only {evidence.cases} of {_MOST_PROMPTS} prompts get any output, and {len(stuck)} repeat")
        evidence.summary = sentence
        return
    finding = Finding("repetition", sentence)
    finding.hint = "The fault shows in short, single requests. Prompts score as language, so look at decoding."
    finding.tags.add("degenerate")
    descriptions.add_output(finding, writer.text, stuck[0], None)
    raise finding


def _is_stuck(writer: Writer, server: Server, reply: Reply, seed: int) -> bool:
    """A weak model may repeat a phrase or a line break under greedy decoding. Sampling leads it out of that."""
    if sense.stutters(reply.tokens):
        if writer.text.decode(reply.tokens[-2:]).strip():
            return True
    elif not sense.loops(reply.text):
        return False
    settings = ChatSettings(_SAMPLED_STEPS, temperature=1.0, top_p=1.0, seed=seed)
    response = server.chat(_as_a_prompt(writer, server, reply.prompt), settings).response
    sampled = response.choices[0]
    return sampled.finish != "stop" and sense.loops(sampled.content)


def _as_a_prompt(writer: Writer, server: Server, tokens: Sequence[int]) -> Prompt:
    return TextPrompt(writer.text.decode(tokens)) if server.info.takes_only_text else TokenPrompt(tuple(tokens))
