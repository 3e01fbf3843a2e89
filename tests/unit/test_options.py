"""Options tell a default from the user's choice, in any process."""

import copy
import pickle

import pytest

from inferdiff.core.options import DEFAULT_MODELS, SUITES, Options
from inferdiff.plugin.scale.wire import Orders
from inferdiff.runner.questions import Readers, questions


def pickled(options):
    return pickle.loads(pickle.dumps(options))


def sent_to_a_worker(options):
    return Orders.decode(Orders(pickled(options), {}).encode()).options


@pytest.mark.parametrize("copied", [pickled, copy.deepcopy, sent_to_a_worker])
def test_a_copy_names_only_what_the_user_named(copied):
    default = copied(Options())
    assert not default.names("quantization")
    assert questions(default, [], [], Readers(), narrowed=False) == []
    assert (default.names_suites, default.names_models) == (False, False)

    chosen = copied(Options(suites=tuple(SUITES), models=tuple(DEFAULT_MODELS)))
    assert (chosen.names("quantization"), chosen.names_suites, chosen.names_models) == (True, True, True)
