"""What the user asked a run. Exit code 0 needs an answer to each question, so every result stores them all."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from inferdiff.core.target import ANY_DTYPE

REFUSED = "refused"
"""In a result's details: how many of the check's cases reached no verdict, and why the first did not."""
SET_ASIDE = "set_aside"
"""In a result's details: the checkpoint's settings that no check applies."""
LEFT_OUT = "left_out"
"""In a result's details: why what ran is not the model that the user has."""
FILE_COVERAGE = "file_coverage"
"""In a result's details, for recorded scores: sentences on how much of the file was judged, and what was left out."""
SKIPPED = "skipped_parts"
"""In a result's details: the parts of the model that no check runs, such as a vision tower."""
_FIELDS = {"suite", "model", "engine", "dtype"}


@dataclass(frozen=True)
class Question:
    """One thing that the user asked for. The verdict of any check that it ``concerns`` answers it.

    A new field needs a default, so that stored questions still open.
    """

    what: str
    """The question as the user wrote it."""
    fields: dict[str, str] = field(default_factory=dict)
    """What a result must have as its suite, model, engine or dtype."""
    names: Sequence[str] = ()
    """A result's ``suite/check`` must contain one of these, if there are any."""
    output: bool = False
    """Whether only a verdict on the model's output will do: on its scores, or on the tokens that they choose."""
    whole: bool = False
    """Whether each of the check's cases needs a verdict."""
    if_applicable: bool = False
    """Whether it needs no answer if all its checks do not apply to the model."""
    if_started: bool = False
    """Whether it needs no answer if no case of its checks ran, as for a default model whose engine is missing."""

    def concerns(self, check: Mapping[str, Any]) -> bool:
        """Whether a check can answer this question. ``check`` has the fields of a result."""
        name = f"{check['suite']}/{check['check']}"
        if any(check[field_name] != wanted for field_name, wanted in self.fields.items()):
            return False
        if self.names and not any(part in name for part in self.names):
            return False
        return not (self.output and check["dtype"] == ANY_DTYPE)

    def stored(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value}

    @classmethod
    def from_stored(cls, stored: Any) -> Question:
        """Read a stored question, ignoring fields of a later release. Raises ``TypeError`` if it is damaged."""
        known = {name: stored[name] for name in cls.__dataclass_fields__ if name in stored}
        question = cls(**known)
        texts = [question.what, *question.names, *dict.values(question.fields)]
        if not all(isinstance(text, str) for text in texts) or not question.fields.keys() <= _FIELDS:
            raise TypeError("not a question")
        return question
