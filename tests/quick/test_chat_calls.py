"""A server's finding stores its call, which replays and shrinks by the promise of its kind."""

from types import SimpleNamespace

import pytest

from helpers import result_of
from inferdiff.checks.chat.output import Output
from inferdiff.core.calls import Call, Chat, ChatSettings, Schedule, ScheduledRequest
from inferdiff.core.probe import PROBE, Probe
from inferdiff.core.responses import ChatResponse, Choice
from inferdiff.core.server_traits import ServerTraits
from inferdiff.inputs import chats
from toy_server import faults, shared_url

STAGES = "reply_is_right_at_each_stage"
SCHEDULES = "drawn_schedule_equals_alone"
AMPLE = 600


@pytest.fixture(scope="module")
def run():
    """Takes a model of the toy server and a check, and returns the result."""
    return lambda model, check, diagnose=0, **options: result_of(
        shared_url(), check, reference="tiny:chat", served_model=model, diagnose=diagnose, **options
    )


def stored_call(result):
    return {"request": Call.from_json(result.request).to_json()}


@pytest.mark.parametrize(
    ("fault", "check", "needs"),
    [
        (faults.SHOWS_STOP_STRINGS, "stop_strings_end_the_reply[whole]", "The fault needs stop strings."),
        (faults.STREAM_LOSES_A_CHARACTER, "streamed_reply_equals_whole[text]", "The fault needs streaming."),
    ],
)
def test_a_stored_chat_shows_its_fault_until_that_is_mended(run, fault, check, needs):
    finding = run(fault, check, diagnose=AMPLE)
    assert finding.diagnosis["needs"] == needs
    replayed = run(fault, check, replay=stored_call(finding))
    assert (replayed.verdict, replayed.kind, replayed.tags) == ("diverged", finding.kind, finding.tags)
    assert run(faults.HEALTHY, check, replay=stored_call(finding)).verdict == "pass"


def test_a_conversation_shrinks_as_its_call(run):
    finding = run(faults.DROPS_SYSTEM_MESSAGES, STAGES, diagnose=AMPLE)
    messages = Call.from_json(finding.input["request"]).prompt.messages
    assert finding.kind == "template"
    assert [(message["role"], len(message["content"])) for message in messages] == [("system", 2), ("user", 2)]
    assert Probe.from_json(finding.details[PROBE]).body["messages"] == messages


def test_an_input_that_is_a_conversation_replays(run):
    conversation = {"messages": [{"role": "system", "content": "Be brief."}, chats.FOR_A_SHORT_REPLY]}
    assert run(faults.DROPS_SYSTEM_MESSAGES, STAGES, replay=conversation).kind == "template"
    assert run(faults.HEALTHY, STAGES, replay=conversation).verdict == "pass"


def test_a_prompt_past_the_context_is_stored_and_not_shrunk(run):
    finding = run(faults.CUTS_LONG_PROMPTS, "prompt_is_never_truncated[conversation]", diagnose=AMPLE)
    assert (finding.kind, finding.input) == ("truncation", None)
    assert len(Call.from_json(finding.request).prompt.messages) == 5


def test_a_stored_schedule_is_judged_by_its_promise(run):
    shared = tuple(range(40, 70))
    call = Schedule((ScheduledRequest((*shared, 80), 4), ScheduledRequest((*shared, 81, 82), 4, waits=True)))
    stored = {"request": call.to_json()}
    assert run(faults.CACHE_KEEPS_A_TOKEN_TOO_MANY, SCHEDULES, replay=stored).kind == "scores"
    assert run(faults.HEALTHY, SCHEDULES, replay=stored).verdict == "pass"


@pytest.mark.parametrize("prompt", [{"messages": [chats.FOR_A_TOOL], "tools": chats.TOOLS}, "Once", [40, 41]])
def test_a_chat_is_stored_without_loss(prompt):
    settings = ChatSettings(8, 5, stop=("a b",), temperature=None, top_k=0, logit_bias=((7, -3.0),))
    call = Chat.of(prompt, settings)
    assert Call.from_json(call.to_json()) == call
    assert settings.sampling == {"top_k": 0, "logit_bias": ((7, -3.0),)}


def test_a_stored_chat_names_its_neutral_temperature():
    stored = Chat.of("Once", ChatSettings(8)).to_json()
    assert Call.from_json(stored).settings.sampling == {"temperature": 0}


def test_a_probe_keeps_a_wrong_value_of_none():
    stored = Probe("/v1/chat/completions", {}, "total_tokens", wrong=None).to_json()
    assert stored == {"path": "/v1/chat/completions", "body": {}, "field": "total_tokens", "wrong": None}


@pytest.mark.parametrize(("adds_a_first_space", "expected"), [(True, None), (False, 1)])
def test_a_token_that_may_have_lost_its_space_is_not_named(adds_a_first_space, expected):
    spec = SimpleNamespace(by_text={"sea": 1, " sea": 2, "ing": 3}, adds_a_first_space=adds_a_first_space)
    server = SimpleNamespace(traits=ServerTraits(decodes_tokens_alone=True))
    output = Output(ChatResponse(), Choice(), spec, server)
    assert (output.id_of("sea"), output.id_of("ing")) == (expected, 3)
