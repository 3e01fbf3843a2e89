"""An original of which there is only the config. The candidate's metadata must show that it is the right one."""

from __future__ import annotations

from typing import TYPE_CHECKING

from inferdiff.core.errors import NotRun
from inferdiff.models import facts
from inferdiff.models.artifact import Artifact

if TYPE_CHECKING:
    from inferdiff.models.files import ModelFiles


def require_agreement(original: ModelFiles, candidate: Artifact) -> None:
    """Raise ``NotRun`` if the original is a bare config that makes other logits than the candidate's metadata do."""
    if not candidate.needs_only_a_config or not original.is_a_bare_config:
        return
    expected = original.facts()
    actual = candidate.facts()
    differing = facts.differences(expected, actual)
    wrong = {name: (expected[name], actual[name]) for name in differing if name in facts.IDENTITY + facts.IN_THE_LOGITS}
    beside = candidate.facts_beside_files(original.folder)
    wrong |= {name: (stated, held) for name, (stated, held) in beside.items() if not stated.allows(held)}
    if wrong:
        rows = (facts.row(name, *pair) for name, pair in wrong.items())
        listed = "; ".join("{name} {original} against {converted} ({field})".format_map(row) for row in rows)
        raise NotRun(f"the config of {original.name} contradicts the metadata of {candidate.path.name}: {listed}")
