"""Sampled sequences from any engine, with the scores that they were picked from."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

from inferdiff.checks.chat import greedy
from inferdiff.checks.chat.turn import Turn, server_of
from inferdiff.checks.sampling.options import Mode
from inferdiff.checks.subject import Judge
from inferdiff.core.calls import Sample
from inferdiff.core.chat import Ask
from inferdiff.core.errors import NoOutput, NotRun
from inferdiff.core.sampler import Drawn, Rules, Sampler
from inferdiff.core.trace import Greedy, Tokens
from inferdiff.inputs import chats

LENGTH, ROUNDS = 48, 6
"""Of a server's reply, and how many replies usually tell its sampler."""
MOST_ROUNDS = 12
"""How many replies the test of one setting may ask a server for. It stops once their tokens are enough."""
_LISTED = 20
PROBES = 2
"""How many requests tell whether a server has a fixed seed of its own."""


class Source:
    """An engine in the run's own process or in a worker."""

    rules: Sequence[Rules] = (Rules(),)
    settings: Sequence[str] = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "logit_bias")
    """Those that a request can name."""

    def __init__(self, judge: Judge, *, drafts: bool = False) -> None:
        self.judge, self._drafts = judge, drafts
        self.rounds = ROUNDS if drafts else 3

    @property
    def stated(self) -> dict[str, Any]:
        """The settings of the model's files that the engine applies unless a request names others."""
        return {}

    def draw(self, named: Mapping[str, Any] | None, round_: int, seed: int, choices: int = 1) -> list[Drawn]:
        """What is not ``named`` is off. With ``None``, a server's defaults apply."""
        effort = self.judge.subject.effort
        rows, steps = (1, LENGTH) if self._drafts else (effort.sampled_rows, effort.sampled_length)
        return self._sampled(named, round_, seed, choices, 1 if choices > 1 else rows, steps)

    def _sampled(
        self, named: Mapping[str, Any] | None, round_: int, seed: int, choices: int, rows: int, steps: int
    ) -> list[Drawn]:
        inputs = self.judge.subject.inputs
        steps = min(steps, inputs.longest // 2)
        prompts = [inputs.prompt(min(8, inputs.prompt_length), 37 * (round_ * rows + row)) for row in range(rows)]
        settings = Greedy(steps, draft="assistant", draft_tokens=3) if self._drafts else Greedy(steps)
        call = Sample.of(prompts, settings, Sampler(**named or {}), seed, choices)
        with Mode(self.judge, "speculative" if self._drafts else "alone", [inputs.prompt(2)]).as_the_base():
            sequences: list[Drawn] = self.judge.subject.recorder.run(call)
        return sequences

    def said(self, named: Mapping[str, Any], seed: int, choices: int = 1) -> Sequence[Tokens | str]:
        return [
            each.tokens for each in self._sampled(named, 0, seed, choices, 1, self.judge.subject.effort.sampled_length)
        ]

    def require_seeds(self) -> None:
        """Raises ``NotRun`` if the engine is known to ignore a seed as it is set up."""

    def text_of(self, token: int) -> str:
        return f"{self.judge.subject.text.decode([token])!r} (id {token})"


class Served(Source):
    def __init__(self, judge: Judge) -> None:
        self.judge, self._server, self.rounds = judge, server_of(judge), MOST_ROUNDS
        self.rules, self.settings = self._server.traits.sampler_rules, [*self._server.traits.sampler_settings]
        self._spec = self._server.completions.read_spec()
        self.told: dict[str, Any] = {name: max(0, value) for name, value in self._server.served.defaults}

    @property
    def stated(self) -> dict[str, Any]:
        return greedy.of_a_server(self._spec.generation) if self._spec else {}

    def ask(self, named: Mapping[str, Any] | None, round_: int, length: int = LENGTH, **more: Any) -> Ask:
        """Through the chat endpoint, unless the model has no template."""
        prompt: Any = [chats.OPEN_QUESTIONS[round_ % len(chats.OPEN_QUESTIONS)]]
        if not self._spec or not self._spec.has_template:
            prompt = self.judge.subject.inputs.prompt(8, 37 * round_)
            prompt = self.judge.subject.text.decode(prompt) if self._server.served.without_ids else prompt
        off = {name: getattr(Sampler, name) for name in self.settings}
        length = min(length, (self._server.info.context or 1 << 20) // 4)
        return Ask(prompt, length, {} if named is None else off | {**named}, more, _LISTED)

    def draw(self, named: Mapping[str, Any] | None, round_: int, seed: int, choices: int = 1) -> list[Drawn]:
        _ = self.judge.subject.reference  # before anything is paid for
        # Users send no seed, and with one vLLM leaves its usual sampler for another. So only each third draw has one.
        is_seeded = round_ % 3 == 2 or self._has_a_fixed_seed()
        turn = Turn(self.judge, self.ask(named, round_, **self._more(seed if is_seeded else None, choices)))
        if not turn.choice.logprobs and not turn.tokens and turn.said.strip():
            raise NotRun("the server does not list the tokens of its reply")
        if not (turns := [each for each in map(turn.of_choice, range(len(turn.response.choices))) if each.tokens]):
            raise NoOutput("the replies end at once, or have bytes that are no character")
        return [each.drawn() for each in turns]

    def _has_a_fixed_seed(self) -> bool:
        """Such a server draws the same random numbers for each request, and the judge needs independent ones."""

        def repeats_itself() -> bool:
            with contextlib.suppress(NoOutput):
                return len({self.said({"temperature": 1.0}, None)[0] for _ in range(PROBES)}) == 1
            return False

        if is_fixed := self.judge.subject.part("has a fixed seed", repeats_itself):
            self.judge.evidence.note("Without a seed the server repeats its reply, so each request had a seed.")
        return is_fixed

    def require_seeds(self) -> None:
        if reason := self._server.connection.why_seeds_are_ignored():
            raise NotRun(reason)

    def said(self, named: Mapping[str, Any], seed: int | None, choices: int = 1) -> Sequence[Tokens | str]:
        answered = Turn(self.judge, self.ask(named, 0, 16, **self._more(seed, choices))).response
        return [each.reasoning + each.content for each in answered.choices]

    def _more(self, seed: int | None, choices: int) -> dict[str, int]:
        if choices > 1 and not self._server.traits.takes_several_choices:
            raise NotRun(f"{self._server.served.kind} has no n")
        return ({} if seed is None else {"seed": seed}) | ({"n": choices} if choices > 1 else {})

    def text_of(self, token: int) -> str:
        return f"{self._spec.decode([token])!r} (id {token})" if self._spec else f"id {token}"


def source_of(judge: Judge) -> Source:
    return Source(judge) if "processors" in judge.subject.pairing.offers else Served(judge)
