"""The calls of sampling, LoRA, Outlines and sessions can be stored, and a session follows an order step by step."""

import json
from pathlib import Path

import pytest

from inferdiff.core.calls import (
    Call,
    FirstBanned,
    GenerateConstrained,
    GenerateWithLora,
    GenerateWithOptions,
    InSession,
    Sample,
    SearchWithOptions,
)
from inferdiff.core.sampler import Sampler, StopStrings
from inferdiff.core.trace import Beam, Constraint, Greedy
from inferdiff.engines.sessions import HasSessions, Session

FOLDER = Path("/models/llama")
OPTIONS = Sampler(temperature=0, logit_bias=((7, -4.0),), bad_words_ids=((1, 2),))
CALLS = [
    Sample.of([[1, 2], [3]], Greedy(8, draft="assistant", draft_tokens=3), Sampler(top_p=0.75), 5, 3),
    GenerateWithOptions.of([[1, 2]], Greedy(8, end_tokens=(9,)), OPTIONS, StopStrings(("ab",), FOLDER)),
    SearchWithOptions.of([[1, 2]], Beam(8, width=3), None),
    GenerateWithLora.of(FOLDER, [[1], [2]], (False, True), Greedy(4)),
    GenerateConstrained.of(FOLDER, False, ["A"], Constraint("json", {"type": "object"}), 32, no_pad=True),
    FirstBanned(FOLDER, False, Constraint("choice", ["no"]), ((4, 5),)),
    InSession("live", ({"call": "set", "name": "cache", "value": None}, {"call": "generate", "prompt": [1]})),
]


@pytest.mark.parametrize("call", CALLS, ids=lambda call: call.method)
def test_a_stored_call_is_the_same_call(call):
    assert Call.from_json(json.loads(json.dumps(call.to_json()))) == call


def test_a_stored_batch_must_say_which_rows_get_the_adapter():
    stored = GenerateWithLora.of(FOLDER, [[1], [2]], (False, True), Greedy(4)).to_json()
    stored["arguments"]["adapted"] = [True]
    with pytest.raises(ValueError, match="asks for the adapter"):
        Call.from_json(stored)


def test_the_choices_of_a_prompt_are_its_row():
    assert Sample.of([[1], [2]], Greedy(4), Sampler(), choices=2).rows("abcd") == [["a", "b"], ["c", "d"]]


class Remembering(Session):
    def __init__(self):
        self.prompts = []

    def generate(self, prompt):
        self.prompts.append(prompt)
        return list(self.prompts)


class Counting(HasSessions):
    started = 0

    def new_session(self):
        self.started += 1
        return Remembering()


def test_a_session_goes_on_only_with_its_own_order():
    engine = Counting()
    first, second, third = ({"call": "generate", "prompt": [token]} for token in (1, 2, 3))
    engine.in_session("live", [first])
    assert (engine.in_session("live", [first, second]), engine.started) == ([[1], [2]], 1)
    assert (engine.in_session("live", [first, third]), engine.started) == ([[1], [3]], 2)
    assert (engine.in_session("fresh", [first, third, second]), engine.started) == ([[1], [3], [2]], 3)
