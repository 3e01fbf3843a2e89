"""Sampled sequences from any engine, with the scores that they were picked from."""

from __future__ import annotations

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from inferdiff.checks.chat import greedy
from inferdiff.checks.chat.replies import require_all_choices
from inferdiff.checks.chat.traces import drawn_of
from inferdiff.checks.chat.turn import Turn, chat_spec, recorded_server, send
from inferdiff.checks.judge import Judge
from inferdiff.checks.sampling.options import Mode
from inferdiff.core.calls import Chat, ChatSettings, Sample
from inferdiff.core.errors import NoOutput, NotRun
from inferdiff.core.prompt import ChatPrompt, Prompt, TextPrompt, TokenPrompt
from inferdiff.core.sampler import Drawn, Rules, Sampler
from inferdiff.core.trace import Greedy, Ints, Tokens
from inferdiff.inputs import chats

Named = Mapping[str, Any]
"""The settings of a ``Sampler`` that a request names."""

LENGTH = 48
"""The tokens of a server's reply."""
ROUNDS = 6
"""How many replies usually tell a server's sampler."""
MOST_ROUNDS = 12
"""How many replies the test of one setting may ask a server for. It stops once their tokens are enough."""
PROBES = 2
"""How many requests tell whether a server has a fixed seed of its own."""
_TOP_LOGPROBS = 20


class Source(ABC):
    """An engine, as the checks of its sampler see it."""

    judge: Judge
    rounds: int
    """How often the test of one setting may draw."""
    rules: Sequence[Rules]
    """Its sampler follows one of these."""
    settings: Sequence[str]
    """The settings that a request can name."""

    @property
    def stated(self) -> dict[str, Any]:
        """The settings of the model's files and a server's flags, which apply unless a request names others."""
        return {}

    @abstractmethod
    def draw(self, named: Named | None, round_: int, seed: int) -> list[Drawn]:
        """Sample from this round's prompts. What is not ``named`` is off. With ``None``, a server's defaults apply."""

    @abstractmethod
    def outputs(self, named: Named, seed: int, choices: int = 1) -> Sequence[Tokens | str]:
        """Only the tokens or the text of each choice, always for the same prompt."""

    @abstractmethod
    def text_of(self, token: int) -> str:
        """A token as a sentence names it."""

    def likeliest(self, named: Named, count: int) -> Ints:
        """So many of the best tokens at each position of one draw, the best first."""
        return _likeliest_of(self.draw(named, 0, 0), count)

    def why_seeds_are_ignored(self) -> str | None:
        """The reason, if the engine is known to ignore a seed as it is set up."""
        return None


class LocalSource(Source):
    """An engine in the run's own process or in a worker. With ``drafts``, it samples speculatively."""

    rules = (Rules(),)
    settings = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "logit_bias")

    def __init__(self, judge: Judge, *, drafts: bool = False) -> None:
        self.judge = judge
        self.rounds = ROUNDS if drafts else 3
        self._drafts = drafts

    def draw(self, named: Named | None, round_: int, seed: int) -> list[Drawn]:
        effort = self.judge.subject.effort
        if self._drafts:
            return self._sample(named, round_, seed, rows=1, steps=LENGTH)
        return self._sample(named, round_, seed, rows=effort.sampled_rows, steps=effort.sampled_length)

    def outputs(self, named: Named, seed: int, choices: int = 1) -> Sequence[Tokens | str]:
        steps = self.judge.subject.effort.sampled_length
        return [sequence.tokens for sequence in self._sample(named, 0, seed, rows=1, steps=steps, choices=choices)]

    def text_of(self, token: int) -> str:
        return f"{self.judge.subject.text.decode([token])!r} (id {token})"

    def _sample(
        self, named: Named | None, round_: int, seed: int, *, rows: int, steps: int, choices: int = 1
    ) -> list[Drawn]:
        inputs = self.judge.subject.inputs
        steps = min(steps, inputs.longest // 2)
        prompts = [inputs.prompt(min(8, inputs.prompt_length), 37 * (round_ * rows + row)) for row in range(rows)]
        settings = Greedy(steps, draft="assistant", draft_tokens=3) if self._drafts else Greedy(steps)
        call = Sample.of(prompts, settings, Sampler(**named or {}), seed, choices)
        with Mode(self.judge, "speculative" if self._drafts else "alone", [inputs.prompt(2)]).as_the_base():
            sequences: list[Drawn] = self.judge.subject.recorder.run(call)
        return sequences


class ServerSource(Source):
    """A server. It is asked through its chat endpoint, unless the model has no template."""

    rounds = MOST_ROUNDS

    def __init__(self, judge: Judge) -> None:
        self.judge = judge
        self._server = recorded_server(judge)
        self._spec = chat_spec(judge)
        self.rules = self._server.info.traits.sampler_rules
        self.settings = self._server.info.traits.sampler_settings

    @property
    def stated(self) -> dict[str, Any]:
        of_the_files = greedy.settings_in_the_api(self._spec.generation) if self._spec else {}
        return of_the_files | greedy.settings_of_the_flags(self.judge)

    @property
    def reported_defaults(self) -> dict[str, Any]:
        """The settings that the server says a request gets which names none. A negative one is off."""
        return {name: max(0, value) for name, value in self._server.info.stated_defaults.items()}

    def request(
        self, named: Named | None, round_: int, length: int = LENGTH, seed: int | None = None, choices: int = 1
    ) -> Chat:
        """The request of this round. What is not ``named`` is off, and with ``None`` it names no setting at all."""
        info = self._server.info
        if choices > 1 and not info.traits.takes_several_choices:
            raise NotRun(f"{info.kind} has no n")
        sampling: dict[str, Any] = {"temperature": None}
        if named is not None:
            sampling |= {name: getattr(Sampler, name) for name in self.settings}
            sampling |= named
        prompt = self._prompt(round_)
        max_tokens = min(length, (self._server.info.context or 1 << 20) // 4)
        return Chat(prompt, ChatSettings(max_tokens, _TOP_LOGPROBS, seed=seed, choices=choices, **sampling))

    def draw(self, named: Named | None, round_: int, seed: int) -> list[Drawn]:
        return [drawn_of(choice) for choice in self._sampled(named, round_, seed)]

    def likeliest(self, named: Named, count: int) -> Ints:
        """They are those that the server lists, if it lists enough. The next request then waits for no reference."""
        choices = self._sampled(named, 0, 0)
        rows = [list(choice.output.scores_at(at)) for choice in choices for at in range(len(choice.output.tokens))]
        full_rows = [row[:count] for row in rows if len(row) >= count]
        if full_rows and self._server.info.traits.has_raw_logprobs:
            self._server.info.require_known(token for row in full_rows for token in row)
            return np.array(full_rows)
        tape = self.judge.subject.tape
        if tape and tape.is_sealed:
            raise NotRun("for this server the request is made from the reference's scores, so no recording has it")
        return _likeliest_of([drawn_of(choice) for choice in choices], count)

    def _sampled(self, named: Named | None, round_: int, seed: int) -> list[Turn]:
        """The choices of one reply that have tokens."""
        _ = self.judge.subject.reference  # without one, the check ends before anything is paid for
        # Users send no seed, and with one vLLM leaves its usual sampler for another. So only each third draw has one.
        is_seeded = round_ % 3 == 2 or self._has_a_fixed_seed()
        turn = send(self.judge, self.request(named, round_, seed=seed if is_seeded else None))
        if not turn.choice.logprobs and not turn.output.tokens and turn.output.parsed_text.strip():
            raise NotRun("the server does not list the tokens of its reply")
        choices = [choice for choice in turn.all_choices() if choice.output.tokens]
        if not choices:
            raise NoOutput("the replies end at once, or have bytes that are no character")
        return choices

    def outputs(self, named: Named, seed: int | None, choices: int = 1) -> Sequence[Tokens | str]:
        turn = send(self.judge, self.request(named, 0, 16, seed, choices))
        if choices > 1:
            require_all_choices(turn)
        return [choice.reasoning + choice.content for choice in turn.response.choices]

    def text_of(self, token: int) -> str:
        return f"{self._spec.decode([token])!r} (id {token})" if self._spec else f"id {token}"

    def why_seeds_are_ignored(self) -> str | None:
        return self._server.adviser().why_seeds_are_ignored()

    def _prompt(self, round_: int) -> Prompt:
        if self._spec and self._spec.has_template:
            return ChatPrompt([chats.OPEN_QUESTIONS[round_ % len(chats.OPEN_QUESTIONS)]])
        tokens = self.judge.subject.inputs.prompt(8, 37 * round_)
        if self._server.info.takes_only_text:
            return TextPrompt(self.judge.subject.text.decode(tokens))
        return TokenPrompt(tokens)

    def _has_a_fixed_seed(self) -> bool:
        """Such a server draws the same random numbers for each request, and the judge needs independent ones."""

        def repeats_itself() -> bool:
            with contextlib.suppress(NoOutput):
                return len({self.outputs({"temperature": 1.0}, None)[0] for _ in range(PROBES)}) == 1
            return False

        is_fixed = self.judge.subject.memo.get("has a fixed seed", repeats_itself)
        if is_fixed:
            self.judge.evidence.note("Without a seed the server repeats its reply, so each request had a seed.")
        return is_fixed


def _likeliest_of(sequences: Sequence[Drawn], count: int) -> Ints:
    logits = np.concatenate([sequence.logits for sequence in sequences])
    return np.argpartition(-logits, range(count), axis=-1)[:, :count]


def source_of(judge: Judge) -> Source:
    return LocalSource(judge) if "processors" in judge.subject.pairing.offers else ServerSource(judge)
