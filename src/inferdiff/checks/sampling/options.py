"""The calls that test logits processors, lengths and stop strings, in each way of decoding."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from inferdiff.checks.judge import Judge
from inferdiff.checks.sampling import applied
from inferdiff.core.calls import DecodeWithOptions, GenerateWithOptions, SearchWithOptions
from inferdiff.core.errors import FATAL, Crash, Finding, NotApplicable, NotRun
from inferdiff.core.sampler import Drawn, Sampler, StopStrings
from inferdiff.core.trace import Beam, Decoding, Greedy, Tokens
from inferdiff.models.text import Text

MODES = ("alone", "padded", "beams", "speculative")
OPTIONS = (
    "repetition_penalty",
    "no_repeat_ngram_size",
    "logit_bias",
    "bad_words_ids",
    "suppress_tokens",
    "min_new_tokens",
    "forced_eos_token_id",
)
ALL_OPTIONS = "all"
_NO_OPTIONS = Sampler(temperature=0)


class Mode:
    """One of ``MODES`` on some prompts. Its options are made of the tokens that it gives without any, so they act."""

    def __init__(self, judge: Judge, name: str, prompts: Sequence[Sequence[int]]) -> None:
        self._judge = judge
        self._name = name
        self._prompts = prompts if name == "padded" else prompts[-1:]
        self._inputs = judge.subject.inputs
        self._recorder = judge.subject.recorder
        self._settings = _settings_of(name, self._inputs.new_tokens)

    @contextlib.contextmanager
    def as_the_base(self) -> Iterator[None]:
        """A crash in the body is a finding only if this way of decoding runs without any option."""
        try:
            yield
        except Crash as crash:
            if crash.kind not in FATAL:
                self._plain_output()
            raise

    def option_is_applied(self, option: str) -> None:
        if option == ALL_OPTIONS:
            self._all_are_applied()
            return
        plain = self._plain_output()
        [(commonest, _)] = Counter(plain).most_common(1)
        values: dict[str, Any] = {
            "repetition_penalty": 1.4,
            "no_repeat_ngram_size": 2,
            "logit_bias": ((commonest, -4.0),),
            "bad_words_ids": (plain[-2:],),
            "suppress_tokens": (commonest,),
            "min_new_tokens": len(plain) // 2,
            "forced_eos_token_id": (plain[0],),
        }
        end_tokens = plain[1:2] if option == "min_new_tokens" else ()
        self._check(self._call(replace(_NO_OPTIONS, **{option: values[option]}), end_tokens))

    def own_settings_are_applied(self) -> None:
        checkpoint = self._judge.subject.sources.checkpoint
        generation = checkpoint.generation if checkpoint else {}
        if not applied.own_options(generation) and not generation.get("min_length"):
            raise NotApplicable("the checkpoint's own settings have no penalty, ban or minimum length")
        if generation.get("min_length") and self._name == "padded" and not self._inputs.info.encoder_decoder:
            raise NotRun("the checkpoint has a min_length, which counts the padding")
        with self.as_the_base():
            self._check(self._call(None, self._inputs.info.end_tokens))

    def stops_at_a_string(self) -> None:
        subject = self._judge.subject
        plain = self._plain_output()
        checkpoint = subject.sources.checkpoint
        if not checkpoint or not subject.text.reads_prose:
            raise NotApplicable("the model has no tokenizer")
        is_asked_for = subject.options.names("sampling") or any("stop" in name for name in subject.options.checks)
        if self._name == "speculative" and not is_asked_for:
            raise NotRun("it tests transformers alone, not this model: use --suite sampling")
        stop = StopStrings((_stop_string_in(plain, subject.text),), checkpoint.folder.absolute())
        unused = next(token for token in reversed(range(self._inputs.vocabulary)) if token not in plain)
        self._check(self._call(_NO_OPTIONS, end_tokens=(unused,), stop=stop))

    def _all_are_applied(self) -> None:
        """Test all options in one call. If that fails, each is tried alone, so the finding names the one at fault."""
        unused = reversed(range(self._inputs.vocabulary))
        options = Sampler(
            temperature=0,
            repetition_penalty=1.4,
            no_repeat_ngram_size=2,
            min_new_tokens=self._settings.new_tokens // 2,
            logit_bias=((next(unused), -4.0),),
            suppress_tokens=(next(unused),),
            bad_words_ids=((self._prompts[0][-1], next(unused)),),
            forced_eos_token_id=(next(unused),),
        )
        try:
            self._check(self._call(options, end_tokens=(next(unused),)))
        except Finding as finding:
            if finding.kind not in FATAL:
                for option in OPTIONS:
                    self.option_is_applied(option)
            raise

    def _plain_output(self) -> Tokens:
        """What this way of decoding gives for the first prompt without any option. All checks share it."""
        outputs: dict[str, Tokens] = self._judge.subject.memo.get("outputs without options", dict)
        key = f"{self._name} {self._prompts}"
        if key not in outputs:
            try:
                with self._recorder.simplifying({}):  # shrinking must not change what the options are made of
                    outputs[key] = self._run(self._call(_NO_OPTIONS))[0].tokens
            except Crash as crash:
                if crash.kind in FATAL:
                    raise
                raise NotRun(
                    "this way of decoding crashes even without any option, as its check in the decoding suite reports"
                ) from crash
        return outputs[key]

    def _call(
        self, options: Sampler | None, end_tokens: Tokens = (), stop: StopStrings | None = None
    ) -> DecodeWithOptions:
        kind = SearchWithOptions if isinstance(self._settings, Beam) else GenerateWithOptions
        return kind.of(self._prompts, replace(self._settings, end_tokens=end_tokens), options, stop)

    def _run(self, call: DecodeWithOptions) -> list[Drawn]:
        sequences: list[Drawn] = self._recorder.run(call)
        self._judge.evidence.paths |= {sequence.path: None for sequence in sequences if sequence.path}
        return sequences

    def _check(self, call: DecodeWithOptions) -> None:
        applied.options_are_applied(self._judge, call, self._run(call))


def _settings_of(mode: str, new_tokens: int) -> Decoding:
    if mode == "beams":
        return Beam(new_tokens, width=3)
    if mode == "speculative":
        return Greedy(new_tokens, draft="assistant", draft_tokens=3)
    return Greedy(new_tokens)


def _stop_string_in(output: Tokens, text: Text) -> str:
    """The first piece of plain text in the output that starts inside one token and spans the next two."""
    for position in range(1, len(output) - 3):
        start = max(0, len(text.decode(output[:position])) - 1)
        span = text.decode(output[: position + 2])[start:]
        has_a_control_token = any(control in span for control in text.control_tokens)
        if span.isascii() and len(span.strip()) > 1 and not has_a_control_token:
            return span
    raise NotRun("the model's output has no plain text to stop at")
