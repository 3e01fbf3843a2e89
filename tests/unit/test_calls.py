"""A call is data. A setting is declared on its field, and everything else follows from that."""

import json
from dataclasses import dataclass, field

import pytest

from inferdiff.core.calls import Call, Generate, Reuse, Score, Search
from inferdiff.core.calls.base import KINDS
from inferdiff.core.errors import Crash
from inferdiff.core.prompt import ChatPrompt, Prompt, TokenPrompt
from inferdiff.core.recorder import Origin, Recorder
from inferdiff.core.trace import Beam, Greedy
from inferdiff.diagnose.needs import Needs
from inferdiff.diagnose.shrinking import SETTINGS, Shrinker, are_simplifications


@dataclass(frozen=True)
class Penalised(Greedy):
    penalty: float = field(default=1.0, metadata={"label": "a repetition penalty of {}"})
    spared: tuple[int, ...] = field(default=(), metadata={"builds_on": "penalty"})


@pytest.fixture
def penalised(monkeypatch):
    """For one test, ``Generate`` has two more settings."""
    monkeypatch.setitem(KINDS, "generate", Generate)

    @dataclass(frozen=True)
    class GeneratePenalised(Generate):
        method = "generate"
        settings: Penalised

    return Penalised(8, chunk=2, penalty=1.3, spared=(4,))


class Fragile:
    """It crashes on the settings for which ``fails`` holds."""

    def __init__(self, fails):
        self.fails = fails

    def generate(self, prompts, settings):
        if self.fails(settings):
            raise Crash("crash:ValueError", "It broke.")
        return []


def diagnosed(settings, fails):
    """The shrunk case, its call, and the sentence on what it needs."""
    engine = Recorder(Fragile(fails))

    def attempt(case):
        try:
            with engine.simplifying(case.get(SETTINGS, {})):
                engine.generate([case["prompt"]], settings)
        except Crash as crash:
            return crash
        return None

    def shows(call, cache=True, dtype=None):
        return fails(call.arguments["settings"]) if cache and not dtype else None

    first = attempt(case := {"prompt": [5, 6, 7]})
    shrinker = Shrinker(first, case, attempt, lambda count: [1] * count, prompts={"prompt": 1}, values={})
    shrinker.run()
    needs = Needs(shrinker.finding.origin, first.origin.call, shows, lambda count, variant: [1] * count)
    return shrinker.case, shrinker.finding.origin.call, needs.sentence("float32")


def test_a_new_setting_is_shrunk_away_where_it_is_not_needed(penalised):
    case, call, needs = diagnosed(penalised, lambda settings: settings.chunk is not None)
    assert call.chosen == {"new_tokens": 1, "chunk": 2}
    assert needs == "The fault needs prefill in chunks."
    assert case[SETTINGS] == {"new_tokens": 1, "penalty": 1.0, "spared": []}
    assert are_simplifications(json.loads(json.dumps(case[SETTINGS])))


def test_a_new_setting_is_named_where_it_is_needed(penalised):
    _, call, needs = diagnosed(penalised, lambda settings: settings.penalty > 1)
    assert call.chosen == {"new_tokens": 1, "penalty": 1.3}
    assert needs == "The fault needs a repetition penalty of 1.3. It also shows without prefill in chunks."


def test_a_setting_stays_while_a_needed_one_builds_on_it(penalised):
    _, call, _ = diagnosed(penalised, lambda settings: bool(settings.spared))
    assert call.chosen == {"new_tokens": 1, "penalty": 1.3, "spared": (4,)}


def test_a_new_setting_is_stored_and_shown(penalised):
    call = KINDS["generate"].of([[5]], penalised)
    assert Call.from_json(json.loads(json.dumps(call.to_json()))) == call
    assert str(penalised) == "Penalised(new_tokens=8, chunk=2, penalty=1.3, spared=(4,))"


def test_a_draft_goes_with_its_length_and_then_its_prefix():
    case, call, _ = diagnosed(Greedy(8, prefix=(3,), draft="lookup", draft_tokens=4), lambda settings: True)
    assert call.chosen == {"new_tokens": 1}
    assert case[SETTINGS] == {"new_tokens": 1, "draft": None, "draft_tokens": 0, "prefix": []}


def test_a_crash_keeps_enough_tokens_to_reach_its_draft():
    _, call, _ = diagnosed(Greedy(20, draft="lookup", draft_tokens=4), lambda settings: bool(settings.draft))
    assert call.chosen == {"new_tokens": 6, "draft": "lookup", "draft_tokens": 4}


@pytest.mark.parametrize(
    ("stored", "fits"),
    [
        ({"new_tokens": 2, "width": 2, "scored": 1, "end_tokens": [], "draft": None, "draft_tokens": 0}, True),
        ({"micro_chunk": None, "chunk": None, "compiled": False, "cache": None, "attention": None}, True),
        ({"new_tokens": 0}, False),
        ({"chunk": 3}, False),
        ({"early_stopping": False}, False),
        ({"colour": None}, False),
        (["chunk"], False),
    ],
)
def test_only_what_shrinking_gives_is_taken_from_a_stored_input(stored, fits):
    assert are_simplifications(stored) == fits


def test_the_dtypes_in_which_a_fault_shows_are_data():
    call = Search.of([[5]], Beam(1, width=2))
    needs = Needs(Origin(call), call, lambda _, cache=True, dtype=None: dtype and dtype != "float32", lambda *_: [1])
    assert needs.sentence("float16") == "The fault needs less precision than float32. It also shows in bfloat16."
    assert needs.dtypes == ["float16", "bfloat16"]


@pytest.mark.parametrize(
    "call",
    [
        Generate.of([[5, 6], [7]], Greedy(3, end_tokens=(2,), draft="lookup")),
        Search.of([[5]], Beam(2, width=3, early_stopping="never")),
        Score.of([5, 6, 7], 2, "sdpa"),
        Reuse.of([5], [[6], [7]], Greedy(1)),
    ],
    ids=lambda call: call.method,
)
def test_a_call_is_stored_whole(call):
    assert Call.from_json(json.loads(json.dumps(call.to_json()))) == call


@pytest.mark.parametrize(
    "stored",
    [
        None,
        {"method": "levitate", "arguments": {}},
        {"method": "generate", "arguments": {"prompts": [[5]]}},
        {"method": "generate", "arguments": {"prompts": ["text"], "settings": {"new_tokens": 1}}},
        {"method": "generate", "arguments": {"prompts": [[1.5]], "settings": {"new_tokens": 1}}},
        {"method": "generate", "arguments": {"prompts": [[5]], "settings": {"new_tokens": 1, "levitation": True}}},
        {"method": "generate", "arguments": {"prompts": [[5]], "settings": {"new_tokens": 1, "width": 3}}},
        {"method": "prefill", "arguments": {"tokens": [5], "scored": "two"}},
    ],
)
def test_a_damaged_call_is_refused(stored):
    with pytest.raises(ValueError):  # noqa: PT011 (the words are the schema library's)
        Call.from_json(stored)


def test_tokens_shrink_to_those_that_the_fault_needs():
    assert TokenPrompt(range(40)).shrink(lambda prompt: {7, 30} <= set(prompt)) == (7, 30)


def test_text_shrinks_to_the_characters_that_the_fault_needs():
    assert Prompt.of("one\ttab in a sentence").shrink(lambda prompt: "\t" in prompt) == "\t"


def test_a_conversation_shrinks_to_the_messages_that_the_fault_needs_and_keeps_its_tools():
    messages = [{"role": role, "content": f"words of the {role}"} for role in ("system", "user", "assistant", "user")]
    tools = [{"type": "function"}]
    smallest = ChatPrompt(messages, tools).shrink(lambda prompt: prompt.messages[0]["role"] == "system")
    assert smallest == ChatPrompt([{"role": "system", "content": "wo"}], tools)


def test_a_method_that_is_no_call_cannot_be_reached():
    with pytest.raises(AttributeError, match="Define a subclass of Call"):
        Recorder(Fragile(bool)).fails(None)
