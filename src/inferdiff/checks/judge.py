"""The ``judge`` that a check is given: the named assertions, for one subject and one check's evidence."""

from __future__ import annotations

from typing import TYPE_CHECKING

from inferdiff.checks import blame
from inferdiff.checks.comparison import Comparison
from inferdiff.checks.evidence import Evidence
from inferdiff.checks.subject import Subject
from inferdiff.core.errors import Finding
from inferdiff.core.questions import LEFT_OUT, SET_ASIDE, SKIPPED
from inferdiff.core.target import ANY_DTYPE
from inferdiff.core.trace import Trace

if TYPE_CHECKING:
    from inferdiff.models.files import ModelFiles


class Judge(Comparison):
    """The comparison of a run's subject, which is a check's ``judge``."""

    def __init__(self, subject: Subject, evidence: Evidence) -> None:
        super().__init__(subject, evidence)
        self.subject = subject
        if files := subject.sources.given.as_checkpoint() or subject.sources.original:
            _note_what_is_left_out(evidence, files, runs_weights=subject.target.dtype != ANY_DTYPE)

    def require_reference(self) -> None:
        """Raises ``NotRun`` if there is no model to compare with, so that a costly check sends nothing in vain."""
        _ = self.subject.reference

    def explain(self, finding: Finding, trace: Trace) -> None:
        blame.of_scores(finding, self.subject, trace)


def _note_what_is_left_out(evidence: Evidence, files: ModelFiles, *, runs_weights: bool) -> None:
    """Record the parts of a checkpoint that no check covers, so that a pass does not claim them."""
    if runs_weights and files.set_aside:
        evidence.details[SET_ASIDE] = files.set_aside
    if remote_code := files.remote_code(generates=runs_weights):
        evidence.details[LEFT_OUT] = remote_code
    if runs_weights and files.parts_beside_text:
        evidence.details[SKIPPED] = files.parts_beside_text
        evidence.note(f"Only the model's path for text is checked, without its {files.parts_beside_text}.")
