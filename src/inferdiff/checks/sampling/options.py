"""Logits processors, lengths and stop strings of an engine that shows its scores, in each way of decoding."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from inferdiff.checks.subject import Judge
from inferdiff.core.compared import Against, Aspect
from inferdiff.core.errors import FATAL, Crash, Finding, NotApplicable, NotRun
from inferdiff.core.sampler import CUTS, Drawn, Rules, Sampler
from inferdiff.core.trace import Beam, Decoding, Greedy, Tokens
from inferdiff.core.words import plural
from inferdiff.judge import calibration
from inferdiff.judge.processors import processed
from inferdiff.models.chat_spec import stated_settings

MODES = ("alone", "padded", "beams", "speculative")
OPTIONS = (
    *("repetition_penalty", "no_repeat_ngram_size", "logit_bias", "bad_words_ids", "suppress_tokens"),
    *("min_new_tokens", "forced_eos_token_id"),
)
ALL_OPTIONS = "all"
_BANNED = -1e4


class Mode:
    """``free`` is what it generates without any option. The options are made of those tokens, so that they act."""

    def __init__(self, judge: Judge, name: str, prompts: Sequence[Sequence[int]]) -> None:
        self._judge, self._name, inputs = judge, name, judge.subject.inputs
        self._prompts = prompts if name == "padded" else prompts[-1:]
        ways: dict[str, Decoding] = {"beams": Beam(inputs.new_tokens, width=3)}
        ways["speculative"] = Greedy(inputs.new_tokens, draft="assistant", draft_tokens=3)
        self.settings = ways.get(name, Greedy(inputs.new_tokens))

    def run(self, settings: Decoding, sampler: Sampler | None, **more: Any) -> list[Drawn]:
        engine: Any = self._judge.subject.bare_engine
        found: list[Drawn] = engine.sample(self._prompts, settings, sampler, self._judge.subject.options.seed, **more)
        self._judge.evidence.paths |= dict.fromkeys(filter(None, (each.path for each in found)))
        return found

    @property
    def free(self) -> Tokens:
        def generate() -> Tokens:
            try:
                return self.run(self.settings, Sampler(temperature=0))[0].tokens
            except Crash as crash:
                if crash.kind in FATAL:
                    raise
                raise NotRun(
                    "this way of decoding crashes even without any option, as its check in the decoding suite reports"
                ) from crash

        return self._judge.subject.part(f"free {self._name} {self._prompts}", generate)

    @contextlib.contextmanager
    def as_the_base(self) -> Iterator[None]:
        """A crash in the body is a finding only if this way of decoding runs without any option."""
        try:
            yield
        except Crash as crash:
            if crash.kind not in FATAL:
                _ = self.free
            raise

    def option_is_applied(self, option: str) -> None:
        if option == ALL_OPTIONS:
            self._all_are_applied()
            return
        free = self.free
        common = Counter(free).most_common(1)[0][0]
        values: dict[str, Any] = {
            "repetition_penalty": 1.4,
            "no_repeat_ngram_size": 2,
            "logit_bias": ((common, -4.0),),
            "bad_words_ids": (free[-2:],),
            "suppress_tokens": (common,),
            "min_new_tokens": len(free) // 2,
            "forced_eos_token_id": (free[0],),
        }
        settings = replace(self.settings, end_tokens=free[1:2]) if option == "min_new_tokens" else self.settings
        sampler = Sampler(temperature=0, **{option: values[option]})
        self._as_processed(self.run(settings, sampler), sampler)

    def _all_are_applied(self) -> None:
        """In one call. If that fails, each is tried alone, so that the finding names the one at fault."""
        prompt, unused = self._prompts[0], reversed(range(self._judge.subject.inputs.vocabulary))
        tokens: dict[str, Any] = {"logit_bias": ((next(unused), -4.0),), "suppress_tokens": (next(unused),)}
        tokens |= {"bad_words_ids": ((prompt[-1], next(unused)),), "forced_eos_token_id": (next(unused),)}
        values: dict[str, Any] = {
            "repetition_penalty": 1.4,
            "no_repeat_ngram_size": 2,
            "min_new_tokens": self.settings.new_tokens // 2,
        }
        sampler = Sampler(temperature=0, **values | tokens)
        try:
            self._as_processed(self.run(replace(self.settings, end_tokens=(next(unused),)), sampler), sampler)
        except Finding as finding:
            for option in () if finding.kind in FATAL else OPTIONS:
                self.option_is_applied(option)
            raise

    def own_settings_are_applied(self) -> None:
        files, info = self._judge.subject.sources.checkpoint, self._judge.subject.inputs.info
        generation = files.generation if files else {}
        stated = {name: value for name, value in stated_settings(generation).items() if name not in CUTS}
        if not Sampler(**stated).chosen() and not generation.get("min_length"):
            raise NotApplicable("the checkpoint's own settings have no penalty, ban or minimum length")
        shortest, sampler = generation.get("min_length") or 0, replace(Sampler(**stated), temperature=0)
        if shortest and self._name == "padded" and not info.encoder_decoder:
            raise NotRun("the checkpoint has a min_length, which counts the padding")
        with self.as_the_base():
            found = self.run(replace(self.settings, end_tokens=info.end_tokens), None)
        for each in found:
            least = stated.get("min_new_tokens", max(0, shortest - len(each.prompt)))
            self._as_processed([each], replace(sampler, min_new_tokens=least))

    def _as_processed(self, sequences: Sequence[Drawn], sampler: Sampler) -> None:
        evidence, under = self._judge.evidence, f"Under {replace(sampler, temperature=1.0)}"
        for whole in sequences:
            assert whole.processed is not None
            # A real output ends before it holds a pad token, which transformers would take for the batch's padding.
            ends = {*whole.end_tokens, whole.padding}
            end = next((at + 1 for at, token in enumerate(whole.tokens) if token in ends), None)
            if whole.prompt[-1] == whole.padding and len(whole.prompt) > 1:
                continue
            drawn = replace(whole, tokens=whole.tokens[:end], logits=whole.logits[:end])
            both = processed(drawn.logits, drawn, sampler, Rules()), whole.processed[:end]
            ours, theirs = (np.maximum(each, _BANNED) for each in both)
            for at, token in np.argwhere(~(np.abs(ours - theirs) <= calibration.OWN_SCORES))[:1].tolist():
                reason = f"{under}, id {token} scores {both[1][at, token]:.4g} at token {at + 1}. "
                reason += f"Its logit is {drawn.logits[at, token]:.4g}, so it should score {both[0][at, token]:.4g}."
                finding = self._finding("processor", reason, drawn)
                finding.tags |= sampler.chosen().keys() - {"temperature"}
                finding.tags |= {"unseen-token"} if token not in (*drawn.prompt, *drawn.tokens[:at]) else set()
                raise finding
            least = theirs.max(axis=-1) if self._name != "beams" else _BANNED + 1
            for at in np.flatnonzero(theirs[range(len(theirs)), drawn.tokens] < least)[:1].tolist():
                raise self._finding("processor", f"{under}, token {at + 1} is not the best that is allowed.", drawn)
            if (length := len(drawn.tokens)) > drawn.longest or (end is None and length < drawn.longest):
                raise self._finding("length", f"{under}, there are {length} tokens, not {drawn.longest}.", drawn)
            evidence.record(Aspect.SAMPLER, Against.REQUEST, length)
        if evidence.positions:
            evidence.summary = (
                f"At {plural(evidence.positions, 'position')}, the scores are as the options define them."
            )

    def stops_at_a_string(self) -> None:
        subject, free = self._judge.subject, self.free
        text, files = subject.text, subject.sources.checkpoint
        if not files or not text.reads_prose:
            raise NotApplicable("the model has no tokenizer")
        options = subject.options
        if self._name == "speculative" and not (
            options.names("sampling") or any("stop" in each for each in options.checks)
        ):
            raise NotRun("it tests transformers alone, not this model: use --suite sampling")
        spans = (
            text.decode(free[: at + 2])[max(0, len(text.decode(free[:at])) - 1) :] for at in range(1, len(free) - 3)
        )
        plain = (each for each in spans if each.isascii() and len(each.strip()) > 1)
        if not (stop := next((each for each in plain if not any(map(each.count, text.control_tokens))), None)):
            raise NotRun("the model's output has no plain text to stop at")
        # Without an end token, transformers pads no row that has stopped.
        unused = next(token for token in reversed(range(subject.inputs.vocabulary)) if token not in free)
        stops = [stop], files.folder.absolute()
        found = self.run(replace(self.settings, end_tokens=(unused,)), Sampler(temperature=0), stops=stops)
        for drawn in found:
            tail, tokens = drawn.prompt[-len(stop) :], drawn.tokens
            texts = [text.decode((*tail, *tokens[:at])) for at in range(len(tokens) + 1)]
            end = next((at for at, each in enumerate(texts) if each.rfind(stop) > texts[0].rfind(stop)), None)
            if end is not None and len(set(tokens[end:])) > (self._name == "padded"):  # the padding is one token
                reason = f"Token {end} completes the stop string {stop!r}, and generation goes on to {len(tokens)}."
                raise self._finding("stop", reason, drawn)
            if end is None and len(tokens) < drawn.longest and unused not in tokens:
                raise self._finding("stop", f"Generation ends at token {len(tokens)}, before {stop!r}.", drawn)
            if end is not None:
                self._judge.evidence.record(Aspect.REPLIES, Against.REQUEST)
                self._judge.evidence.summary = "Generation ends with the token that completes a stop string."
        if not self._judge.evidence.compared:
            raise NotRun("no output reached its stop string")

    def _finding(self, kind: str, reason: str, drawn: Drawn) -> Finding:
        finding, text = Finding(kind, reason), self._judge.subject.text
        finding.details["call"] = f"{self.settings} on prompts of {[*map(len, self._prompts)]} tokens"
        finding.details |= {"prompt": text.decode(drawn.prompt), "output": text.decode(drawn.tokens)}
        return finding
