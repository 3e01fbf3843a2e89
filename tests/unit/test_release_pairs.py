"""The pairs of a release with a bug and the one with its fix, and what a replay of them counts as a success."""

import pytest

from inferdiff.cli.releases import installing
from inferdiff.cli.releases.findings import Trial
from inferdiff.core.errors import UsageError
from inferdiff.resources import SUITES
from release_pairs import PACKAGED, exit_code, read_pairs


def test_each_pair_names_a_check_and_a_later_fix():
    pairs = read_pairs()
    assert len(pairs) >= 8
    assert len({pair.package for pair in pairs}) >= 3
    for pair in pairs:
        suite, check = pair.check.partition("[")[0].split("/")
        assert f"def test_{check}(" in (SUITES / f"test_{suite}.py").read_text()
        assert installing.version(pair.red) < installing.version(pair.green)


@pytest.mark.parametrize(
    ("before", "after", "code"),
    [("bad", "good", 0), ("good", "good", 1), ("bad", "bad", 1), ("bad", "skip", 2), ("skip", "good", 2)],
)
def test_only_red_and_then_a_pass_is_a_success(before, after, code):
    caught = Trial("bad", ""), Trial("good", "")
    assert exit_code([caught, (Trial(before, ""), Trial(after, ""))]) == code


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("format = 1", "format = 2", "has format 2"),
        ('red = "5.12.1"', "red = 5.12", "needs its red"),
        ('kind = "mask"', "", "needs its kind"),
        ("green =", "gren =", "Did you mean green"),
        ("pair.mamba-beams", "pair.other", "no pair 'mamba-beams'"),
    ],
)
def test_a_damaged_file_of_pairs_is_refused(old, new, said, tmp_path):
    (path := tmp_path / "pairs.toml").write_text(PACKAGED.read_text().replace(old, new))
    with pytest.raises(UsageError, match=said):
        read_pairs(["mamba-beams"], path)
