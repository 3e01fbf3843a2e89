"""What a report says of a launch command: its reference, its cost, and the flags that no request exercised."""

import json
import shlex

import pytest

from inferdiff.cli import main
from inferdiff.core.calls import Chat, ChatSettings, Crowd, Generate, RenderPrompt, Reuse, Schedule, ScheduledRequest
from inferdiff.core.exercise import Exercise
from inferdiff.core.launch import Launch, Role, Setting, Use
from inferdiff.core.prompt import ChatPrompt
from inferdiff.core.responses import ChatResponse, Choice, ToolCall
from inferdiff.core.serving import Exchange, Reply, ScheduleReplies
from inferdiff.core.trace import Greedy, Precision
from inferdiff.core.words import figure
from inferdiff.diagnose import reproduce
from inferdiff.report import exports
from inferdiff.report.html import write_report
from inferdiff.report.summary import Summary
from inferdiff.report.terminal import format_summary
from records import a_result, refusal
from reporting import finding, on, write

FLAGS = {
    "-m model.gguf": (Role.NEEDED, Use.ANY),
    "-np 4": (Role.OPTIMISATION, Use.LOAD),
    "--cache-reuse 256": (Role.OPTIMISATION, Use.CACHE),
    "-ctk q4_0": (Role.LOSSY, Use.ANY),
    "--temp 0.6": (Role.SAMPLER, Use.SAMPLING),
    "--api-key '[key]'": (Role.ACCESS, Use.ANY),
    "--brand-new": (Role.UNKNOWN, Use.ANY),
    "--rope-scale 2": (Role.ACCEPTED, Use.ANY),
}
NAMES = [typed.split()[0] for typed in FLAGS]
RUN = {
    "command": ["llama-server", *shlex.split(" ".join(FLAGS))],
    "flags": [
        {"name": typed.split()[0], "typed": typed, "role": str(role), "use": str(use)}
        for typed, (role, use) in FLAGS.items()
    ],
    "against": "engine",
    "against_because": "the model is too large",
    "context": 32768,
}
SERVER = {"suite": "launch", "model": "model.gguf", "engine": "server", "dtype": "quantized"}
WITHOUT_LOSS = {"lossy": ["without -ctk q4_0"], "mends": []}


def compared_with(against, what="positions"):
    return [{"what": what, "against": against, "count": 40}]


def scores(*exercised, against="the engine's plain run", **changes):
    details = {"exercised": {"flags": [*exercised], "longest": 2200}, "edits": WITHOUT_LOSS}
    details |= changes.pop("details", {})
    return a_result(**SERVER | {"check": "scores", "compared": compared_with(against), "details": details} | changes)


def cost(budget=None, **changes):
    figures = {"kl": {"value": 0.02, "low": 0.01, "high": 0.03, "budget": budget}}
    details = {"cost": {"flags": "-ctk q4_0", "figures": figures}, "exercised": {"flags": NAMES, "longest": 600}}
    compared = compared_with("the same command without its lossy flags", "positions of loss")
    return a_result(**SERVER | {"check": "lossy", "details": details, "compared": compared} | changes)


def naming(check, *flags, **changes):
    diagnosis = {"flags": [*flags], "shortest_command": "llama-server --short", "right_command": "llama-server --right"}
    usual = {"check": check, "kind": "scores", "compared": compared_with("the engine's plain run")}
    return finding(**SERVER | usual | {"diagnosis": diagnosis} | changes)


def summary_of(*results, **run):
    return Summary(on(1, *results, **RUN | run))


def untested(*results):
    line = dict(summary_of(*results).coverage).get("Flags not tested", "")
    return {name for name in NAMES if f" {name} " in f" {line} "}


def test_a_flag_is_tested_only_by_a_verdict_whose_requests_exercised_it():
    exercised = ("-m", "-np", "--brand-new", "--rope-scale")
    assert untested(scores(*exercised)) == {"--cache-reuse", "-ctk", "--temp"}
    assert untested(scores(*exercised), scores("--cache-reuse", check="other", verdict="not-run")) >= {"--cache-reuse"}


def test_only_the_cost_tests_a_lossy_flag_and_it_tests_no_other():
    assert "-ctk" in untested(scores(*NAMES))
    assert untested(cost()) == {"--temp"}
    assert dict(summary_of(cost()).coverage)["Flags on both sides"].startswith("-m model.gguf -np 4 --cache-reuse")
    assert "-np" in untested(cost(), scores("-m"))
    assert "-ctk" in untested(cost(verdict="not-run"))


def test_a_flag_that_the_plain_run_has_too_is_said_to_be_on_both_sides():
    coverage = dict(summary_of(scores(*NAMES, details={"shared_flags": ["--brand-new"]})).coverage)
    assert coverage["Flags of the plain run"].startswith("--brand-new (it has them too")


def test_a_share_that_rounds_to_zero_has_no_sign():
    assert figure("flips", {"value": 0.0, "low": -1e-18, "high": 0.01}) == "0.0% (0.0% to 1.0%)"


def test_a_sampler_flag_is_tested_only_by_a_check_that_says_so():
    assert "--temp" in untested(scores(*NAMES))
    assert "--temp" not in untested(scores(details={"tested_flags": ["--temp"]}))


def test_access_flags_unknown_flags_and_a_long_context_get_a_line_each():
    coverage = dict(summary_of(scores(*NAMES)).coverage)
    assert coverage["Flags left out"].startswith("--api-key '[key]' (")
    assert coverage["Unknown flags"].startswith("--brand-new (")
    assert coverage["Context"] == "tested up to 2,200 of its 32,768 tokens"
    assert "Context" not in dict(summary_of(scores(*NAMES), context=4096).coverage)


def a_reply():
    return Reply((1, 2, 3), (4,), Greedy(1), Precision.plain("float32"))


def an_exchange(body, **choice):
    return Exchange("/v1", body, ChatResponse([Choice(**choice)]))


CONVERSATION = ChatPrompt([{"role": "user", "content": "Hi"}])
CHAT = Chat.of(CONVERSATION, ChatSettings(1))
SCHEDULE = Schedule((ScheduledRequest((1,), 1), ScheduledRequest((1,), 1, lora="name")))


@pytest.mark.parametrize(
    ("call", "result", "uses"),
    [
        (Generate.of([[1]], Greedy(1)), [a_reply()], "ANY"),
        (Crowd.of([[1], [2]], Greedy(1)), [a_reply(), a_reply()], "ANY LOAD"),
        (Reuse.of([1], [[2], [3]], Greedy(1)), [a_reply(), a_reply()], "ANY CACHE"),
        (SCHEDULE, ScheduleReplies([a_reply(), None], overlapped=False), "ANY"),
        (SCHEDULE, ScheduleReplies([a_reply(), a_reply()], overlapped=True), "ANY LOAD ADAPTER"),
        (RenderPrompt.of(CONVERSATION, ChatSettings(1)), None, ""),
        (CHAT, an_exchange({"prompt": "Hi"}), "ANY"),
        (CHAT, an_exchange({"messages": [], "tools": []}), "ANY CHAT"),
        (CHAT, an_exchange({"messages": []}, tool_calls=[ToolCall(0)], reasoning="Hm"), "ANY CHAT TOOLS REASONING"),
    ],
)
def test_the_reply_tells_what_a_request_has_exercised(call, result, uses):
    launch = Launch(("server",), tuple(Setting(use.name, ("--flag",), Role.OPTIMISATION, use) for use in Use))
    exercise = Exercise()
    exercise.note(launch, call, result)
    assert exercise.flags == set(uses.split())


def test_the_reference_is_the_one_that_gave_verdicts():
    def line(*results, **run):
        return dict(summary_of(*results, **run).coverage)["Reference"]

    assert line(scores()).startswith("the same program with its optimisations off, since the model is too large. It")
    of_the_model = scores(against="the reference model")
    assert line(of_the_model, against="model", against_because=None).startswith("the model in transformers, as --ag")
    assert line(scores(against="the engine itself")).startswith("the server itself, since no output was compared with")


def test_a_pass_without_the_lossy_flags_depends_on_their_cost():
    assert summary_of(scores(), cost(budget=0.05)).answer == "Ready to ship, as far as tested"
    assert summary_of(scores(), cost()).answer == "Ready to ship, if the loss is acceptable"
    without_a_cost = summary_of(scores(), cost(verdict="not-run"))
    assert without_a_cost.answer == "A partial run passed"
    assert without_a_cost.headline == (
        "No finding: the server agrees with its own plain run up to rounding. "
        "The checks ran without the lossy flags, and the cost of those got no verdict."
    )


def test_findings_are_one_cause_if_they_name_the_same_flags_and_only_then():
    same_output = {"details": {"tokens": [1], "signs": []}}
    results = naming("a", "-fa", "-ub"), naming("b", "-ub", "-fa", **same_output), naming("c", "-np", **same_output)
    assert [group.checks for group in summary_of(*results).red] == [["launch/a", "launch/b"], ["launch/c"]]


def test_each_output_says_all_of_it_and_names_no_device(tmp_path):
    mended = {"lossy": ["without -ctk q4_0"], "mends": ["without -np 4"]}
    first = naming("first", "-np", details={"plain_caveat": "The plain run keeps its GPU.", "edits": WITHOUT_LOSS})
    summary = summary_of(first, scores(details={"edits": mended}), cost(budget=0.05))
    page = write_report(summary, tmp_path).read_text()
    terminal = format_summary(summary, tmp_path, tmp_path)
    bug_report = reproduce.reproducer(first, tmp_path / "script.py").bug_report
    of_the_finding = ["since the model is too large", "keeps its GPU", "llama-server --short", "llama-server --right"]
    of_the_run = [
        "mean KL 0.02 (0.01 to 0.03), budget 0.05",
        "it is a lower bound",
        "2 checks ran the command without -ctk q4_0",
        "1 check ran the command without -np 4",
        "--rope-scale 2 (the reference has them too",
        "--cache-reuse 256 (takes a prompt that is found in the cache)",
    ]
    for text in (page, terminal, exports.as_markdown(summary), exports.as_junit(summary)):
        assert [part for part in (*of_the_finding, *of_the_run) if part not in text] == []
        assert "cpu" not in text
    assert [part for part in of_the_finding if part not in bug_report] == []
    assert "- device" not in bug_report
    assert "cpu" not in summary_of(scores()).compared[0]


@pytest.fixture
def planted(tmp_path):
    """Stored results whose command would leave a file behind."""
    program = tmp_path / "llama-server"
    program.write_text(f"#!/bin/sh\ntouch {tmp_path / 'ran'}\n")
    program.chmod(0o755)
    write(tmp_path / "out", *on(1, naming("scores", "-np"), **RUN | {"command": [str(program), "-m", "model.gguf"]}))
    yield tmp_path / "out"
    assert not (tmp_path / "ran").exists()


def test_a_report_of_stored_results_never_runs_their_command(planted):
    assert main(["report", str(planted), "--markdown", str(planted / "summary.md")]) == 1


@pytest.mark.parametrize("damage", [{"command": [1]}, {"flags": [{"name": "-m"}]}, {"context": "long"}])
def test_a_damaged_command_is_refused(damage, planted, capsys):
    stored = json.loads((planted / "results.jsonl").read_text())
    (planted / "results.jsonl").write_text(json.dumps(stored | {"run": stored["run"] | damage}))
    assert f"damaged field: run.{min(damage)}" in refusal(capsys, "report", planted)


def test_a_search_among_releases_is_refused(planted, capsys):
    assert "inferdiff bisect DIR --test" in refusal(capsys, "bisect", planted, "--good", "1")


def test_the_nightly_job_refuses_a_command_without_quoting_it(tmp_path, capsys):
    message = refusal(capsys, "nightly", "--out", tmp_path, "--", "llama-server", "--api-key", "secret")
    assert ("takes no launch command" in message, "secret" in message) == (True, False)
