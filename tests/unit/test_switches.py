"""What restarting a server without each feature tells of a finding."""

from types import SimpleNamespace

import pytest

from inferdiff.core.budget import Budget
from inferdiff.core.errors import Finding
from inferdiff.diagnose.switches import needed
from inferdiff.engines.vllm.plugin import Vllm


@pytest.mark.parametrize(
    ("shows", "features", "says"),
    [
        ({"cache": False, "graphs": True, "": True}, ["cache"], "goes away in a server without cache. It also shows"),
        ({"cache": None, "graphs": True, "": True}, [], "no verdict without cache"),
        ({"cache": False, "graphs": False, "": False}, [], "needs earlier requests"),
    ],
)
def test_a_feature_is_named_only_if_a_fresh_server_shows_the_finding(shows, features, says):
    started, finding = [], Finding("scores", "Wrong.")
    finding.input = {"prompt": [1]}
    switches = {name: lambda name=name: started.append(name) for name in shows}
    plugin = Vllm()
    plugin._switches = switches
    subject = SimpleNamespace(plugin=plugin)
    subject.options = SimpleNamespace(diagnose=None)
    found = needed(
        subject, finding, lambda case: {True: [finding], False: [], None: None}[shows[started[-1]]], Budget(0)
    )
    assert (found["features"], says in found["needs"], started[-1]) == (features, True, "")
