"""Whether a tokenizer treats special tokens as the original's does: around a prompt, and in generated text."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from pathlib import Path

from inferdiff.checks.evidence import Evidence
from inferdiff.checks.tokenization.tokenizers import Tokenizers
from inferdiff.core.compared import Against, Aspect
from inferdiff.core.errors import Finding, NotApplicable
from inferdiff.core.results import TOKENIZER_CALL
from inferdiff.core.words import plural, some
from inferdiff.models.standard import FILE, Standard, frame_of

_MARKER = re.compile(
    r"<[|\uff5c].*[|\uff5c]>|<(pad|mask|2mass|unused\d+|(start|end)_of_turn|eos|/s|(fim|repo|file)[-\w]+)>|\[@BOS@]"
)
"""Tokens that converters and engines hide or print by their look, whatever the original says."""


def same_frame(tokenizers: Tokenizers, evidence: Evidence) -> None:
    """The candidate puts the same tokens around a prompt."""
    evidence.details[TOKENIZER_CALL] = "frame"
    standard = tokenizers.standard
    actual = frame_of(tokenizers.candidate)
    of_standard = frame_of(standard)
    of_auto = frame_of(tokenizers.auto)
    evidence.record(Aspect.IDS, Against.ORIGINAL)

    expected = of_standard
    source = standard.name
    if of_auto != of_standard:
        if _config_sets_the_frame(tokenizers.original.folder) and (actual == of_auto or tokenizers.is_a_folder):
            evidence.note(f"tokenizer_config.json overrides what {FILE} puts around a prompt.")
            expected = of_auto
            source = "the original"
        elif actual == of_auto and tokenizers.is_a_folder:
            tokenizers.note_an_inherited_departure()
            expected = of_auto

    if actual != expected:
        finding = Finding(
            "frame",
            f"{tokenizers.title} makes a prompt {_spelled(standard, *actual)}; "
            f"{source} makes it {_spelled(standard, *expected)}.",
        )
        finding.hint = (
            "A folder sets this in the post_processor of tokenizer.json, and a GGUF file in "
            "tokenizer.ggml.add_bos_token and add_eos_token."
        )
        if standard.name == FILE and of_auto in (of_standard, actual):
            odd = tokenizers.title if of_auto == of_standard else standard.name
            finding.hint = f"{odd} is the odd one out. {finding.hint}"
        raise finding
    before, after = actual
    evidence.summary = f"Both put {plural(len(before), 'token')} before a prompt and {len(after)} after it."


def same_hidden_tokens(tokenizers: Tokenizers, evidence: Evidence) -> None:
    """The candidate leaves the same added tokens out of the text that it prints."""
    added = tokenizers.standard.added
    hidden = set(tokenizers.candidate.info.control_ids)
    if not added:
        raise NotApplicable("the tokenizer has no added tokens")
    wrong = {token for token in added if added[token].special != (token in hidden)}
    if original := tokenizers.original_as_loaded:
        wrong &= hidden ^ set(original.info.control_ids)
    else:
        wrong = {token for token in wrong & hidden if not _MARKER.fullmatch(added[token].content)}
    evidence.cases = len(added)
    evidence.record(Aspect.TEXT, Against.ORIGINAL, len(added))
    if wrong:
        mistakes = []
        for verb, tokens in (("hides", wrong & hidden), ("prints", wrong - hidden)):
            if tokens:
                mistakes.append(f"{verb} {some([repr(added[token].content) for token in sorted(tokens)])}")
        reason = f"In generated text, {tokenizers.title} {' and '.join(mistakes)}, unlike the original."
        finding = Finding("hidden-tokens", reason)
        finding.hint = 'Engines hide a token that is "special" in tokenizer.json, or of the type CONTROL in GGUF.'
        raise finding
    evidence.summary = f"Of {plural(len(added), 'added token')}, none is hidden or printed by mistake."


def _spelled(standard: Standard, before: Sequence[int], after: Sequence[int]) -> str:
    return " ".join([*map(standard.piece, before), "TEXT", *map(standard.piece, after)])


def _config_sets_the_frame(folder: Path) -> bool:
    file = folder / "tokenizer_config.json"
    return file.is_file() and bool({"add_bos_token", "add_eos_token"} & json.loads(file.read_bytes()).keys())
