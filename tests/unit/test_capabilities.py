"""engines/capabilities.py explains every capability. A misspelt one would leave out its checks without a word."""

import re

import pytest

from inferdiff.engines.capabilities import CAPABILITIES, capabilities
from inferdiff.engines.mixins import Converts, RunsElsewhere, RunsLocally
from inferdiff.engines.plugin import CHECKPOINT
from inferdiff.engines.registry import BUILT_IN
from records import ROOT


def test_a_plugin_cannot_offer_an_unknown_capability():
    assert capabilities("weights batches") == {"weights", "batches"}
    with pytest.raises(ValueError, match="'batchs' is no capability"):
        capabilities("weights batchs")


def test_each_capability_that_a_check_needs_is_explained():
    sources = "".join(path.read_text() for path in (ROOT / "suites").glob("*.py"))
    needed = set(re.findall(r'\bneeds\("(\w+)"\)', sources))
    assert "beam_search" in needed
    assert needed <= CAPABILITIES.keys()


@pytest.mark.parametrize("plugin", BUILT_IN.values(), ids=BUILT_IN)
def test_a_plugins_mixins_fit_what_it_declares(plugin):
    assert isinstance(plugin, RunsLocally) != isinstance(plugin, RunsElsewhere)
    assert isinstance(plugin, Converts) == (CHECKPOINT in plugin.formats[1:])
