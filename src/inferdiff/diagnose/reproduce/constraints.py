"""The verdicts on output under a constraint. Scripts include the source of these functions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from inferdiff.checks.constrained import _escaped, _letter, _satisfies
from inferdiff.core.trace import Constraint, Masked, Tokens


def masks_wrongly(outputs: Sequence[Masked]) -> bool:
    moved, allows_unknown = max(each.moved for each in outputs), any(each.allows_unknown for each in outputs)
    print(f"The mask changes the scores of allowed tokens by up to {moved:.2g}.")
    print(f"It allows {'an' if allows_unknown else 'no'} id that the tokenizer does not have.")
    return bool(moved) or allows_unknown


def breaks_it(constraint: Constraint, outputs: Sequence[Masked]) -> bool:
    broken = [each.text for each in outputs if not (each.ended and _satisfies(each.text, constraint))]
    print(f"These outputs do not satisfy the constraint, or do not end: {broken!a}")
    return bool(broken)


def bans_a_choice(constrainer: Any, choices: Constraint) -> bool:
    """Feeds each choice to the mask letter by letter."""
    spelled = [[_letter(constrainer._tokenizer(False), char) for char in text] for text in choices.value]
    banned = constrainer.first_banned(choices, spelled)
    for text, at in zip(choices.value, banned, strict=True):
        print(f"On the way to {text!a}, the mask {'never stops' if at is None else f'stops after {text[:at]!a}'}.")
    return any(at is not None for at in banned)


def changes_free_output(constrainer: Any, prompts: Sequence[str], new_tokens: int) -> bool:
    """Under a constraint that the free output meets, the output must stay the same."""
    outputs = constrainer.generate(prompts, None, new_tokens, no_pad=False, spare=False)
    free = [_spellable(constrainer._tokenizer(False), output.tokens) for output in outputs]
    assert any(text for _, text in free), "no constraint can name the free output"
    met = Constraint("regex", f"({'|'.join(_escaped(text) for _, text in free if text)})[ -~]*")
    outputs = constrainer.generate(prompts, met, new_tokens, no_pad=False, spare=False)
    pairs = [(tokens, output.tokens[: len(tokens)]) for (tokens, _), output in zip(free, outputs, strict=True)]
    for tokens, constrained in pairs:
        print(f"The free output {tokens} meets the constraint. Under it, the output is {constrained}.")
    return any(tokens != constrained for tokens, constrained in pairs)


def _spellable(tokenizer: Any, tokens: Tokens) -> tuple[Tokens, str]:
    """The first tokens that are whole, ordinary text, and that text with its leading space."""
    anchor, text = tokenizer("a", add_special_tokens=False)["input_ids"], ""
    for count, token in enumerate(tokens):
        longer = tokenizer.decode([*anchor, *tokens[: count + 1]]).removeprefix(tokenizer.decode(anchor))
        if token in tokenizer.all_special_ids or "\ufffd" in longer or len(longer) <= len(text):
            return tokens[:count], text
        text = longer
    return tokens, text
