"""Whether a candidate's folder holds a tokenizer at all."""

from __future__ import annotations

from pathlib import Path

from inferdiff.checks.evidence import Evidence
from inferdiff.checks.tokenization.tokenizers import Tokenizers
from inferdiff.core.compared import Against, Aspect
from inferdiff.core.errors import Finding
from inferdiff.models.text import has_tokenizer


def hold_a_tokenizer(folder: Path, tokenizers: Tokenizers, evidence: Evidence) -> None:
    evidence.record(Aspect.SETTINGS, Against.ORIGINAL)
    if not has_tokenizer(folder):
        finding = Finding("tokenizer-files", "The original has a tokenizer, and the folder has none.")
        finding.hint = "Its users cannot load it as they load the original. Copy the tokenizer's files into it."
        raise finding
    evidence.summary = f"The folder has a tokenizer of {tokenizers.candidate.info.vocabulary:,} tokens."
