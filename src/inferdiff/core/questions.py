"""What the user asked a run. Exit code 0 needs an answer to each question, so every result stores them all."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from inferdiff.core.target import ANY_DTYPE

REFUSED = "refused"
"""In a result's details: how many of the check's cases reached no verdict, and why the first did not."""
SET_ASIDE, LEFT_OUT = "set_aside", "left_out"
"""There too: the checkpoint's settings that no check applies, and why what ran is not the model that the user has."""
_FIELDS = {"suite", "model", "engine", "dtype"}
_OF_THE_FILE_ALONE = "weights_lose_only_their_bits"
_OF_THE_REQUEST, _OF_EACH_STAGE = ("chat", "sampling"), "reply_is_right_at_each_stage"
"""The other checks of these suites hold whatever the model computes."""


def compares_output(check: Mapping[str, Any]) -> bool:
    beside = check["suite"] in _OF_THE_REQUEST and check["check"] != _OF_EACH_STAGE
    return bool(check["dtype"] != ANY_DTYPE and check["check"] != _OF_THE_FILE_ALONE and not beside)


@dataclass(frozen=True)
class Question:
    """The verdict of any check that it ``concerns`` answers it. A new field needs a default."""

    what: str
    """As the user wrote it."""
    fields: dict[str, str] = field(default_factory=dict)
    """What a result must have as its suite, model, engine or dtype."""
    names: Sequence[str] = ()
    """Its ``suite/check`` must contain one of these, if there are any."""
    output: bool = False
    """Whether only a check that compares the engine's output will do."""
    whole: bool = False
    """Whether each of the check's cases needs a verdict."""
    if_applicable: bool = False
    """Whether it needs no answer if all its checks do not apply to the model."""
    if_started: bool = False
    """Whether it needs none if no case of its checks could run, as for a default model whose engine is missing."""
    beyond_loss: bool = False
    """Whether a measured loss will not do. Without a budget, any output passes that."""

    def concerns(self, check: Mapping[str, Any]) -> bool:
        """``check`` has the fields of a result."""
        name = f"{check['suite']}/{check['check']}"
        return (
            all(check[each] == value for each, value in self.fields.items())
            and (not self.names or any(text in name for text in self.names))
            and (not self.output or compares_output(check))
            and not (self.beyond_loss and check["check"].startswith("loss_on_"))
        )

    def stored(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value}

    @classmethod
    def from_stored(cls, stored: Any) -> Question:
        """Raises ``TypeError`` if it is damaged. Fields of a later release are passed over."""
        known = {name: stored[name] for name in cls.__dataclass_fields__ if name in stored}
        question = cls(**known)
        texts = [question.what, *question.names, *dict.values(question.fields)]
        if not all(isinstance(each, str) for each in texts) or not question.fields.keys() <= _FIELDS:
            raise TypeError("not a question")
        return question
