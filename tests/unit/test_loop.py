"""The case loop on a space whose cases say how they end."""

import pytest

from inferdiff.checks.case_space import CaseSpace, shortened
from inferdiff.checks.evidence import Evidence
from inferdiff.core.errors import HANG, Crash, Finding, NotApplicable, NotRun, UsageError
from inferdiff.core.options import Options
from inferdiff.runner.loop import CaseLoop

ENDINGS = {
    "r": lambda: Finding("red", "It is red."),
    "a": lambda: Finding("accepted", "It is accepted."),
    "c": lambda: Crash("accepted", "It is an accepted crash."),
    "h": lambda: Crash(HANG, "It hangs."),
    "n": lambda: NotRun("it is refused"),
    "x": lambda: NotApplicable("it has no such path"),
}


class Words(CaseSpace):
    """The first letter of a word that is in ``ENDINGS`` decides how its case ends. Without one, it passes."""

    def __init__(self, fixed, drawn="", at_the_end=None, is_survey=False):
        self._fixed, self._drawn, self._at_the_end, self.is_survey = fixed, drawn, at_the_end, is_survey
        self.ran = []

    def fixed(self):
        return [{"word": word} for word in self._fixed.split()]

    def drawn(self):
        return [{"word": word} for word in self._drawn.split()]

    def takes(self, case):
        return case.keys() == {"word"}

    def fits(self, case):
        return case["word"].isascii()

    def run(self, case):
        self.ran.append(case["word"])
        for letter in filter(ENDINGS.__contains__, case["word"]):
            raise ENDINGS[letter]()

    def conclude(self):
        if self._at_the_end:
            raise ENDINGS[self._at_the_end]()

    def shrink(self, finding, attempt, budget):
        return shortened(finding, attempt, "word")


def outcome(space, earlier="", **options):
    """The evidence, and what the loop raised."""
    evidence = Evidence(accepts=lambda found: found.kind == "accepted", earlier=[{"word": w} for w in earlier.split()])

    def diagnose(shrink, budget, seconds):
        first = evidence.finding
        evidence.finding = shrink(lambda found: found.verdict == first.verdict)

    try:
        CaseLoop(evidence, space).run(Options(**{"diagnose": 0} | options), 0, diagnose)
    except (Finding, NotRun) as error:
        return evidence, error
    return evidence, None


@pytest.mark.parametrize(
    ("earlier", "fixed", "drawn", "ran", "kept"),
    [
        ("", "1 2", "3", "1 2 3", None),
        ("", "1 r 2", "3", "1 r", "r"),
        ("", "a1 a2", "3", "a1 a2 3", "a1"),
        ("", "a 1", "r 2", "a 1 r", "r"),
        ("", "c r", "1", "c", "c"),
        ("r1 1 \u00e9", "2", "3", "r1 1 2", "r1"),
        ("r1", "r2", "", "r1 r2", "r1"),
        ("c", "r", "", "c r", "r"),
        ("h 1", "2", "", "h", "h"),
    ],
)
def test_which_cases_run_and_which_finding_is_kept(earlier, fixed, drawn, ran, kept):
    _, error = outcome(space := Words(fixed, drawn), earlier)
    assert (space.ran, error and error.input["word"]) == (ran.split(), kept)


def test_earlier_inputs_are_listed_if_they_reach_a_verdict_and_do_not_count():
    evidence, error = outcome(Words("1"), "2 n")
    assert (error, evidence.cases, evidence.details["replayed"]) == (None, 1, [{"word": "2"}])


def test_a_replay_runs_its_input_alone_and_an_empty_one_runs_all():
    for stored, ran in (({"word": "9"}, ["9"]), ({}, ["1", "2"])):
        outcome(space := Words("1", "2"), replay=stored)
        assert space.ran == ran
    with pytest.raises(UsageError, match=r"which has \['other'\], is not one that this check takes"):
        outcome(Words("1"), replay={"other": 1})


def test_refused_cases_are_noted_and_never_make_a_pass():
    evidence, error = outcome(Words("n 1", "n2"))
    assert (error, evidence.cases, [*evidence.notes]) == (None, 1, ["2 of 3 cases did not run: it is refused."])
    assert type(outcome(Words("n", "1"))[1]) is NotRun
    assert type(outcome(Words("1 x"))[1]) is NotApplicable
    assert type(outcome(Words("1 n", is_survey=True))[1]) is NotRun


def test_a_survey_goes_on_past_a_red_divergence():
    _, error = outcome(space := Words("r1 r2 3", is_survey=True))
    assert (space.ran, error.input) == (["r1", "r2", "3"], {"word": "r1"})


@pytest.mark.parametrize(("fixed", "kind"), [("1", "red"), ("1 c", "red"), ("1 h", HANG)])
def test_an_accepted_crash_does_not_hide_what_the_cases_before_it_show(fixed, kind):
    assert outcome(Words(fixed, at_the_end="r"))[1].kind == kind


@pytest.mark.parametrize(
    ("word", "seconds", "left"),
    [("12r45", 600, "r"), ("12r45", 0, "12r45"), ("12r45", 1e-9, "12r45"), ("12a45", 600, "12a45"), ("1h", 600, "1h")],
)
def test_only_a_red_finding_is_shrunk_and_only_within_the_budget(word, seconds, left):
    evidence, error = outcome(space := Words(word), diagnose=seconds)
    assert (error.input["word"], evidence.cases, len(space.ran) > 1) == (left, 1, left != word)
    assert any("see --diagnose" in note for note in evidence.notes) == (seconds == 1e-9)


def test_a_finding_is_not_shrunk_into_an_accepted_one():
    assert outcome(Words("raaa"), diagnose=600)[1].input == {"word": "r"}


def test_a_hang_while_shrinking_ends_the_experiments():
    _, error = outcome(space := Words("r1h2"), diagnose=600)
    assert (space.ran, error.kind) == (["r1h2", "h2"], "red")
