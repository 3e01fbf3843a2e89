"""The calls of the constrained suite, and what each promises."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from typing import Any

from inferdiff.checks.evidence import Evidence
from inferdiff.checks.judge import Judge
from inferdiff.checks.promises import promise_of
from inferdiff.core.calls import FirstBanned, GenerateConstrained
from inferdiff.core.compared import Against, Aspect
from inferdiff.core.errors import ExpectedOutput, Finding, NotApplicable, NotRun
from inferdiff.core.recorder import Origin, Recorder
from inferdiff.core.trace import Constraint, Masked, Tokens
from inferdiff.core.words import plural
from inferdiff.judge.exact import first_difference
from inferdiff.models.text import CheckpointText

_LONGEST = 32
"""The new tokens of a call whose output must end. No constraint of the suite allows more characters."""
_FREE_TOKENS = 5
_HOW_TO_ASK = "use --suite constrained or --profile nightly"


class Constraints:
    """Outlines on the model under test. Each public method is a check."""

    def __init__(self, judge: Judge) -> None:
        subject = judge.subject
        options = subject.options
        if subject.inputs.info.encoder_decoder:
            raise NotApplicable("the constrained suite is for decoder-only models")
        if not isinstance(subject.text, CheckpointText) or subject.text.tokenizer.eos_token_id is None:
            raise NotRun("Outlines needs a tokenizer with an end token")
        self._judge = judge
        self._text = subject.text
        self._inputs = subject.inputs
        self._recorder = subject.recorder
        self._folder = subject.text.folder.absolute()
        self._is_asked_for = options.names("constrained") or bool(options.checks) or options.profile == "nightly"
        self._compiles = options.profile == "nightly" or subject.target.device != "cpu"

    def outputs_satisfy(self, constraint: Constraint, prompts: Sequence[str], *, no_pad: bool, spare: bool) -> None:
        call = self._generation(prompts, constraint, _LONGEST).changed(no_pad=no_pad, spare=spare)
        _outputs_satisfy_the_constraint(self._judge, call, self._recorder.run(call))

    def allow_each(self, choices: Sequence[str]) -> None:
        if not self._is_asked_for:
            raise NotRun(f"it tests Outlines alone, not this model: {_HOW_TO_ASK}")
        # Letter by letter: every tokenizer has those, and none puts a space before them.
        spelled = tuple(tuple(_letter(self._text.tokenizer, char) for char in choice) for choice in choices)
        call = FirstBanned(self._folder, self._compiles, Constraint("choice", choices), spelled)
        _every_choice_can_be_reached(self._judge, call, self._recorder.run(call))

    def keep_free_output(self, prompts: Sequence[str]) -> None:
        free_outputs = self._recorder.run(self._generation(prompts, None, _FREE_TOKENS))
        starts = [self._spellable(output.tokens) for output in free_outputs]
        texts = [text for tokens, text in starts if tokens]
        if not texts:
            raise NotRun("the free output starts with a token that no constraint can name")
        constraint = Constraint("regex", f"({'|'.join(map(_escaped, texts))})[ -~]*")
        outputs = self._recorder.run(self._generation(prompts, constraint, _FREE_TOKENS))
        _require_a_mask(outputs)
        for (expected, _), output in zip(starts, outputs, strict=True):
            _mask_only_bans(self._recorder, output)
            position = first_difference(output.tokens[: len(expected)], expected)
            if position is not None:
                reason = f"The free output meets {constraint}, yet token {position + 1} changes under it."
                finding = _finding(self._recorder, "tokens", reason, output)
                finding.details["expected"] = self._text.decode(expected)
                finding.expected_output = ExpectedOutput(list(expected))
                raise finding
        _record(self._judge.evidence, len(texts), "are the free ones")

    def _generation(
        self, prompts: Sequence[str], constraint: Constraint | None, new_tokens: int
    ) -> GenerateConstrained:
        """The call for these prompts. Raises ``NotRun`` if it is too slow here, or too long for the model."""
        if constraint is None or constraint.kind != "choice":
            why = "on a CPU, only float32 gets regular expressions and schemas"
            self._inputs.postpone("grammars", why, _HOW_TO_ASK)
        context = self._inputs.info.context
        longest_prompt = max(map(len, self._text.tokenizer(list(prompts))["input_ids"]))
        if context and longest_prompt + new_tokens > context:
            raise NotRun(f"a context of {context} tokens leaves no room for a constrained output")
        return GenerateConstrained.of(self._folder, self._compiles, prompts, constraint, new_tokens)

    def _spellable(self, tokens: Tokens) -> tuple[Tokens, str]:
        """The first tokens that are whole, ordinary text, and that text with its leading space."""
        anchor = self._text.tokenizer("a", add_special_tokens=False)["input_ids"]
        text = ""
        for count, token in enumerate(tokens):
            longer = self._text.decode([*anchor, *tokens[: count + 1]]).removeprefix(self._text.decode(anchor))
            if token in self._text.control_ids or "\ufffd" in longer or len(longer) <= len(text):
                return tokens[:count], text
            text = longer
        return tokens, text


@promise_of(GenerateConstrained)
def _outputs_satisfy_the_constraint(judge: Judge, call: GenerateConstrained, outputs: Sequence[Masked]) -> None:
    constraint = call.constraint
    if constraint is None or call.new_tokens < _LONGEST:
        raise NotRun("only an output that has room to end can be held against its constraint")
    recorder = judge.sides.recorder
    _require_a_mask(outputs)
    for output in outputs:
        _mask_only_bans(recorder, output)
        if not output.ended or not _satisfies(output.text, constraint):
            how = "does not satisfy" if output.ended else "does not end under"
            raise _finding(recorder, "constraint", f"The output {output.text!r} {how} {constraint}.", output)
    _record(judge.evidence, len(outputs), "satisfy the constraint")


@promise_of(FirstBanned)
def _every_choice_can_be_reached(judge: Judge, call: FirstBanned, positions: Sequence[int | None]) -> None:
    for choice, banned in zip(call.constraint.value, positions, strict=True):
        if banned is not None:
            what = "end there" if banned == len(choice) else f"go on with {choice[banned]!r}"
            finding = Finding("mask", f"Under {call.constraint}, the mask does not let {choice[:banned]!r} {what}.")
            finding.hint = "The fault is in Outlines, with any model."
            finding.origin = Origin(call)
            raise finding
    _record(judge.evidence, len(positions), "can be reached")


def _require_a_mask(outputs: Sequence[Masked]) -> None:
    if not all(output.masked_steps for output in outputs):
        raise NotRun("Outlines' mask never ran")


def _mask_only_bans(recorder: Recorder, output: Masked) -> None:
    """The mask has left the scores of allowed tokens as they were, and has allowed no unknown id."""
    if output.moved:
        reason = f"The mask changes the score of an allowed token by {output.moved:.2g}."
        raise _finding(recorder, "mask", reason, output)
    if output.allows_unknown:
        raise _finding(recorder, "mask", "The mask allows an id that the tokenizer does not have.", output)


def _record(evidence: Evidence, outputs: int, what_holds: str) -> None:
    evidence.record(Aspect.CONSTRAINED, Against.REQUEST, outputs)
    evidence.summary = f"{plural(evidence.count(Aspect.CONSTRAINED), 'output')} {what_holds}."


def _satisfies(text: str, constraint: Constraint) -> bool:
    if constraint.kind == "choice":
        return text in constraint.value
    if constraint.kind == "regex":
        return re.fullmatch(constraint.value, text) is not None
    import jsonschema  # late: it is slow to import

    try:
        jsonschema.validate(json.loads(text), constraint.value)
    except (ValueError, jsonschema.ValidationError):
        return False
    return True


def _letter(tokenizer: Any, char: str) -> int:
    """The id of the token that is this one character. Vocabularies have three ways to spell a space."""
    spellings = (" ", "\u0120", "\u2581") if char == " " else (char,)
    for spelling in spellings:
        token = tokenizer.convert_tokens_to_ids(spelling)
        if token not in (None, tokenizer.unk_token_id):
            return int(token)
    raise NotRun(f"the vocabulary has no token for {char!r}")


def _escaped(text: str) -> str:
    """The text as a regular expression for Rust, which refuses some of Python's escapes."""
    return "".join(char if char.isalnum() else f"\\x{{{ord(char):x}}}" for char in text)


def _finding(recorder: Recorder, kind: str, reason: str, output: Masked) -> Finding:
    finding = Finding(kind, reason)
    finding.details = {"output": output.text, "tokens": list(output.tokens)}
    finding.origin = recorder.origin_of(output)
    return finding
