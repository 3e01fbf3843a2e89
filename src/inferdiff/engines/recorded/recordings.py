"""A recording: all that the checks have asked a server, with what it takes to ask the same again without it."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any

import msgspec

from inferdiff.core import tape_files
from inferdiff.core.errors import NotRun, UsageError
from inferdiff.core.options import Options
from inferdiff.core.tape import Answer, Case, Key, SealedTape
from inferdiff.engines.server import assumptions
from inferdiff.engines.server.served import Served
from inferdiff.inputs.effort import Effort
from inferdiff.models.artifact import Artifact
from inferdiff.text_files import read_bytes, read_text

KIND = "recording"
_MOST_BYTES = 2_000_000_000
_SAMPLE = "The ferry leaves Tromsø at 7:45, doesn't it?\n\n    港 🚢 f(x) = x**2"


class Asked(msgspec.Struct):
    """The options that have decided the requests."""

    seed: Annotated[int, msgspec.Meta(ge=0)]
    profile: str
    dtypes: tuple[str, ...]
    prompts: str | None
    """A digest of the file."""
    suites: tuple[str, ...]
    """Empty unless the user has named some."""
    checks: tuple[str, ...]
    effort: Effort


class Header(msgspec.Struct):
    started: Annotated[datetime, msgspec.Meta(tz=True)]
    model: str
    model_facts: dict[str, str]
    server: Served
    why_seeds_are_ignored: str | None
    asked: Asked
    release: str = ""
    """That of inferdiff."""
    drawn: dict[str, list[Case] | None] = {}
    """Each check that has run, with its drawn cases if it got so far."""
    digest: str = ""
    """Of the lines after the header."""


class Recording:
    def __init__(self, path: Path) -> None:
        """Reads the whole file. Raises ``UsageError`` if it is damaged, or of a later format."""
        self.path = path
        first, *lines = _lines_of(path)
        self.header = tape_files.header_of(path, first, Header)
        if _digest_of(lines) != self.header.digest:
            raise UsageError(f"{path} is cut off, or has been changed since it was recorded. Copy it again.")
        self._answers = tape_files.answers_of(path, lines)

    def tape_of(self, check: str) -> SealedTape:
        """The check's own answers and, after those, the answers that other checks got to the same calls.

        Some requests serve all checks, and are sent by the first that needs them.
        """
        if check not in self.header.drawn:
            raise NotRun("the recording does not have this check")
        answers: dict[Key, list[Answer]] = {}
        for owner in sorted(self._answers, key=lambda owner: owner != check):
            for key, its_answers in self._answers[owner].items():
                answers.setdefault(key, []).extend(its_answers)
        origin = f"recorded at {tape_files.time_in_words(self.header.started)}"
        return SealedTape(answers, origin, self.header.drawn[check])


def header_in(path: Path) -> Header:
    return tape_files.header_of(path, _lines_of(path)[0], Header)


def new_header(
    options: Options, model: Artifact, served: Served, effort: Effort, why_seeds_are_ignored: str | None
) -> Header:
    asked = Asked(
        seed=options.seed,
        profile=options.profile,
        dtypes=tuple(options.dtypes),
        prompts=digest_of_prompts(options),
        suites=tuple(options.suites) if options.names_suites else (),
        checks=tuple(options.checks),
        effort=effort,
    )
    return Header(
        started=tape_files.now(),
        model=str(options.reference),
        model_facts=facts_of(model, served, options),
        server=replace(served, first_failure=None),  # the first answer has it
        why_seeds_are_ignored=why_seeds_are_ignored,
        asked=asked,
    )


def content_of(header: Header, drawn: Mapping[str, list[Case] | None], lines: Sequence[bytes]) -> bytes:
    whole = msgspec.structs.replace(header, drawn=dict(drawn), digest=_digest_of(lines))
    return b"".join([tape_files.header_line(KIND, whole), *lines])


def facts_of(model: Artifact, served: Served, options: Options) -> dict[str, str]:
    """All of a model that decides the requests and their floor. None of it is in the weights."""
    known = {
        name: str(replace(fact, stated=True))
        for name, fact in model.facts().items()
        if not isinstance(fact.value, tuple)  # a GGUF file has its table of RoPE frequencies among the weights
    }
    text = model.text()
    return known | {
        "number of parameters": f"{model.parameters:,}",
        "dtype": assumptions.computed_in(served, options),
        "digest of its precision": _short_digest(asdict(assumptions.precision_of(served, model, options))),
        "digest of its tokenizer": _short_digest(text.encode(_SAMPLE) if text.reads_prose else None),
        "digest of its chat template": _short_digest(getattr(getattr(text, "tokenizer", None), "chat_template", None)),
    }


def digest_of_prompts(options: Options) -> str | None:
    return _digest_of(read_bytes(options.prompts, "prompt file").splitlines()) if options.prompts else None


def _lines_of(path: Path) -> list[bytes]:
    return read_text(path, KIND, _MOST_BYTES).strip().encode().splitlines()


def _short_digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:8]


def _digest_of(lines: Iterable[bytes]) -> str:
    """It leaves out the ends of the lines, which a transfer may change."""
    digest = hashlib.sha256()
    for line in lines:
        digest.update(line.rstrip() + b"\n")
    return digest.hexdigest()
