"""Which findings share a cause, and which paths are called safe."""

import pytest

from inferdiff.report.causes import by_cause
from inferdiff.report.safe_paths import safe_paths
from records import a_result
from reporting import finding


def wrong_scores(check, *signs, dtype="float32", **settings):
    arguments = {"prompts": [[5]], "settings": {"type": "Greedy", "new_tokens": 1, **settings}}
    request = {"method": "generate", "arguments": arguments, "error": 0.5}
    return finding(check=check, dtype=dtype, kind="scores", request=request, details={"signs": list(signs)})


@pytest.mark.parametrize(("sign", "causes"), [("without-feature", 1), ("needs-feature", 2), ("second-fault", 2)])
def test_a_feature_joins_the_plain_paths_finding_only_if_it_adds_nothing(sign, causes):
    assert len(by_cause([wrong_scores("plain"), wrong_scores("chunks", sign, chunk=2)])) == causes


@pytest.mark.parametrize(
    ("passed", "signs", "is_safe"),
    [
        ({"check": "plain", "sensitivity": 0.01}, (), True),
        ({"check": "plain", "sensitivity": 0.9}, (), False),
        ({"check": "another", "sensitivity": 0.01}, (), False),
        ({"check": "plain", "sensitivity": 0.01}, ("wrong-metadata",), False),
    ],
    ids=["right", "its noise hides the error", "it was not given the check", "it reads the same file"],
)
def test_a_path_is_safe_only_if_it_would_have_shown_the_fault(passed, signs, is_safe):
    said = safe_paths([wrong_scores("plain", *signs, dtype="float16"), a_result(dtype="int8", positions=8, **passed)])
    assert said == ["For tiny:llama in transformers on cpu, int8 is right as far as tested; avoid float16."] * is_safe
