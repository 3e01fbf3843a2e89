"""An output under options, against the length that its call asks for."""

import numpy as np
import pytest

from inferdiff.checks.sampling.applied import _follows
from inferdiff.core.errors import Finding
from inferdiff.core.sampler import Drawn, Sampler


def test_an_output_without_tokens_is_too_short():
    no_scores = np.zeros((0, 8), np.float32)
    sequence = Drawn((1, 2), (), no_scores, processed=no_scores, longest=4)
    with pytest.raises(Finding, match="there are 0 tokens, not 4"):
        _follows(Sampler(temperature=0), sequence, is_a_beam=False)
