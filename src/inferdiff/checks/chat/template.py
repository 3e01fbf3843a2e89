"""A server's prompt against the model's own template and tokenizer."""

from __future__ import annotations

from msgspec.structs import replace

from inferdiff.checks.chat.turn import Turn
from inferdiff.core.compared import Against, Aspect
from inferdiff.core.errors import Finding
from inferdiff.core.probe import Probe
from inferdiff.inputs.chats import without_dates
from inferdiff.judge.exact import first_difference


def text_is_the_models(turn: Turn) -> bool:
    """The server's text for the conversation is the one that the model's template gives."""
    spec = turn.spec
    prompt = turn.prompt
    if not spec or prompt.expected_text is None:
        return False
    shown = prompt.shown_text or (prompt.shown_ids and spec.decode(prompt.shown_ids))
    if not shown:
        return False
    turn.judge.evidence.record(Aspect.TEMPLATE, Against.ORIGINAL)
    # A server may leave the BOS token to its tokenizer.
    actual = shown.removeprefix(spec.bos)
    expected = prompt.expected_text.removeprefix(spec.bos)
    if actual == expected:
        return True
    if spec.tells_the_date and without_dates(actual) == without_dates(expected):
        return True  # a server in another time zone may have another day
    if not prompt.shown_text and "".join(actual.split()) == "".join(expected.split()):
        return True  # decoding ids can add a space after a control token
    at = first_difference(actual, expected) or 0
    reason = (
        f"From character {at + 1} on, the server's prompt reads {_excerpt(actual, at)}. "
        f"The model's own template gives {_excerpt(expected, at)}."
    )
    hint = "Give the server the model's own chat template. The model was trained on that, and on no other."
    finding = turn.finding("template", reason, _probe_of_the_text(turn, [expected, spec.bos + expected]), hint=hint)
    finding.details |= {"output": shown, "expected": prompt.expected_text}
    turn.server.adviser().on_template(finding, turn.conversation)
    raise finding


def ids_are_the_models(turn: Turn) -> bool:
    """The server's ids for its own text are those that the model's tokenizer.json gives."""
    spec = turn.spec
    prompt = turn.prompt
    if not spec or not spec.is_exact or prompt.expected_text is None:
        return False
    text = prompt.shown_text or prompt.expected_text
    if spec.bos and prompt.expected_text.startswith(spec.bos):
        text = spec.bos + text.removeprefix(spec.bos)
    expected = spec.encode(text)
    actual = prompt.shown_ids
    if actual is None:
        if turn.response.prompt_tokens not in (None, len(expected)):
            raise _wrong_count(turn, len(expected))
        return False  # a right count is no comparison of ids
    turn.judge.evidence.record(Aspect.IDS, Against.ORIGINAL)
    at = first_difference(actual, expected)
    if at is None:
        return True
    actual_pieces = [spec.decode([token]) for token in actual[at : at + 4]]
    expected_pieces = [spec.decode([token]) for token in expected[at : at + 4]]
    reason = (
        f"From token {at + 1} on, the server has {actual_pieces}. The model's tokenizer.json gives {expected_pieces}."
    )
    hint = "The server adds a token that the template does not have." if actual[1:] == expected else None
    raise turn.finding("prompt-ids", reason, _probe_of_the_ids(turn, expected), hint=hint)


def _wrong_count(turn: Turn, expected: int) -> Finding:
    counted = turn.response.prompt_tokens
    reason = f"The server counts {counted:,} tokens in this prompt, and the model's own files give {expected:,}."
    stage = "prompt-ids" if turn.prompt.shown_text else "prompt"
    return turn.finding(stage, reason, turn.probe("prompt_tokens", right=[expected]))


def _probe_of_the_text(turn: Turn, right: list[str]) -> Probe:
    if turn.response.prompt_text:
        return turn.probe("prompt_text", right=right)
    if turn.prompt.shown_text and turn.prompt.rendering:
        return replace(turn.prompt.rendering.probe, right=right)
    return turn.wrong_field("prompt_ids")  # the text was decoded from these


def _probe_of_the_ids(turn: Turn, expected: list[int]) -> Probe:
    if not turn.response.prompt_ids and turn.prompt.tokenizing:
        return replace(turn.prompt.tokenizing.probe, right=[expected])
    return turn.probe("prompt_ids", right=[expected])


def _excerpt(text: str, at: int) -> str:
    return repr(text[at : at + 60]) if at < len(text) else "nothing more"
