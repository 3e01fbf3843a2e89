"""The chat and sampling suites on a real llama-server. Faults come from its flags, its builds, or a proxy before it."""

import json
import re
import shutil
import time

import gguf
import pytest
from safetensors.torch import load_file, save_file

import converted
import inferdiff
from helpers import in_the_order_of, result_of, results_of, session_of, verdicts
from inferdiff.engines.server.process import free_port
from inferdiff.inputs import chats
from inferdiff.models import lora
from records import python, stored
from reproducing import command_of, replay_command_of, replay_exits, shell_exits
from request_faults import BEFORE_A_SERVER, editing
from serving import chat_file, chat_server, llama_server, proxy

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("briefly")]
COMPARED = {"reference": "tiny:chat", "dtype": None, "diagnose": 0}
STAGES = "reply_is_right_at_each_stage"


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return chat_file(tmp_path_factory.mktemp("chat"))


@pytest.fixture(scope="module")
def server(file):
    with chat_server(file) as running:
        yield running


def test_a_healthy_server_passes_and_gets_no_more_than_was_stated(server, capfd):
    summary = session_of(server.url, suites=("chat", "sampling"), **COMPARED).summary
    assert {each.verdict for each in summary.results} == {"pass"}
    results = {each.check: each for each in summary.results}
    assert "template, token ids, scores, sampler, stop, usage, text" in results[STAGES].reason
    assert "temperature=0.8, top_k=40" in results["defaults_are_the_models"].reason
    for name, most in summary.results[0].run["traffic"].items():
        assert most / 5 < sum(each.details["sent"][name] for each in summary.results) <= most
        assert f"{most:,} {name}" in capfd.readouterr().err or name == "tokens"


@pytest.mark.parametrize("name", BEFORE_A_SERVER)
def test_a_planted_fault_is_found_and_its_script_shows_it(name, server, tmp_path):
    tamper, check, kind, says = BEFORE_A_SERVER[name]
    is_faulty = True
    with proxy(server.url, lambda exchange: tamper(exchange) if is_faulty else None) as url:
        result = result_of(url, check, **COMPARED)
        assert (result.verdict, result.kind) == ("diverged", kind), result.reason
        assert says in f"{result.reason} {result.hint}"
        if "probe" in result.details:
            command = command_of(result, tmp_path)
            assert "Traceback" not in shell_exits(1, command)
            shell_exits(0, command, server.url)
        else:
            command = replay_command_of(result, tmp_path)
            replay_exits(1, command)
            is_faulty = False
            replay_exits(0, command)


def with_settings(file, folder, **settings):
    """The model, with other settings in its generation_config.json."""
    shutil.copytree(file.parent / "chat", folder)
    config = folder / "generation_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))
    return COMPARED | {"reference": str(folder)}


@pytest.mark.parametrize(
    ("flags", "check", "stage", "says"),
    [
        (["--no-jinja", "--chat-template", "chatml"], STAGES, "template", "You run a harbour"),
        (["--repeat-penalty", 1.3], "temperature_zero_is_greedy", "sampler", "repetition_penalty were 1.2 to"),
    ],
)
def test_a_wrong_flag_names_its_stage_and_gets_a_script(flags, check, stage, says, file, server, tmp_path):
    with chat_server(file, *flags) as wrong:
        result = result_of(wrong.url, check, **COMPARED | {"out": tmp_path})
        assert (result.verdict, result.diagnosis.get("stage")) == ("diverged", stage), result.reason
        assert says in f"{result.reason} {result.hint}"
        script, [finding] = tmp_path / result.repro, stored(tmp_path)
        assert [python("-I", "-S", script, *url).returncode for url in ([], [server.url])] == [1, 0]
        assert inferdiff.replay(finding) == 1


def test_a_lost_end_token_is_found(file, server, tmp_path):
    """The file has lost the first token of its vocabulary, which the model's own files name as an end."""
    compared = with_settings(file, tmp_path / "model", eos_token_id=[513, 514, 0]) | {"out": tmp_path / "out"}
    result = result_of(server.url, "end_tokens_end", **compared)
    assert (result.verdict, result.diagnosis["stage"], "'<pad>' (id 0)" in result.reason) == ("diverged", "stop", True)
    with chat_server(file, "--override-kv", "tokenizer.ggml.eos_token_id=int:0") as mended:
        script = tmp_path / "out" / result.repro
        assert [python("-I", "-S", script, *url).returncode for url in ([], [mended.url])] == [1, 0]


def test_the_models_own_settings_are_demanded_and_are_no_fault(file, server, tmp_path):
    compared = with_settings(file, tmp_path / "model", do_sample=True, temperature=0.6, repetition_penalty=1.3)
    checks = "defaults_are", "temperature_zero"
    assert set(verdicts(results_of(server.url, *checks, **compared)).values()) == {"diverged"}
    with chat_server(file, "--temp", 0.6, "--repeat-penalty", 1.3) as right:
        assert set(verdicts(results_of(right.url, *checks, **compared)).values()) == {"pass"}


def test_the_script_of_wrong_defaults(file, tmp_path):
    compared = with_settings(file, tmp_path / "model", do_sample=True, temperature=0.6)
    port = free_port()
    with chat_server(file, port=port) as wrong:
        result = result_of(wrong.url, "defaults_are", **compared)
        assert result.kind == "defaults"
        command = replay_command_of(result, tmp_path)
        replay_exits(1, command)
    with chat_server(file, "--temp", 0.6, port=port):
        replay_exits(0, command)


def test_an_old_build_has_its_real_faults_found(file):
    with llama_server(file, "--jinja", program=converted.oldest_llama_cpp().with_name("llama-server")) as old:
        results = results_of(old.url, "truncated[message]", "the_reply[streamed]", "the_reply[whole]", **COMPARED)
    assert sorted(each.kind or "" for each in results.values()) == ["", "stop", "truncation"]


def test_a_random_model_and_a_server_without_tools_raise_no_alarm(bpe_file):
    """Its output has bytes that are no character, and the server refuses tools under --no-jinja."""
    checks = STAGES, "tool", "the_reply[whole]", "streamed_reply", "json_mode"
    with llama_server(bpe_file, "--no-jinja") as server:
        results = results_of(server.url, *checks, dtype=None, diagnose=0)
    assert not any(each.is_finding for each in results.values())


def test_the_users_own_conversation_is_sent_and_shrunk(server, tmp_path):
    turns = [{"role": role, "content": text} for role, text in (("user", "Hi"), ("assistant", "Yes?"), ("user", "§ 7"))]
    (prompts := tmp_path / "own.jsonl").write_text(json.dumps({"messages": turns}))
    assert result_of(server.url, STAGES, prompts=prompts, **COMPARED).cases == 5
    with proxy(server.url, lambda each: each.forward(lambda text: text.replace("§", "?"))) as url:
        result = result_of(url, STAGES, prompts=prompts, **COMPARED | {"diagnose": 600})
    assert result.kind == "template"
    assert result.input["request"]["arguments"]["prompt"] == {"messages": [{"role": "user", "content": "§ "}]}


def test_the_order_of_a_tools_keys_and_another_date_raise_no_alarm(file, tmp_path):
    compared, template = with_settings(file, tmp_path / "model"), tmp_path / "model/chat_template.jinja"
    (dated := tmp_path / "dated.jinja").write_text("01 Jan 2001" + template.read_text())
    template.write_text("{{ strftime_now('%d %b %Y') }}" + template.read_text())
    tool = {"function": {"parameters": {"type": "object"}, "description": "Tells.", "name": "tide"}, "type": "function"}
    (prompts := tmp_path / "own.jsonl").write_text(json.dumps({"messages": [chats.user("Hi")], "tools": [tool]}))
    with chat_server(file, "--chat-template-file", dated) as server:
        result = result_of(server.url, STAGES, prompts=prompts, **compared)
    assert (result.verdict, result.cases) == ("pass", 5), result.reason


def as_text_alone(change=lambda body: {}):
    """A gateway that takes no ids, lists no tokens, and shows no prompt."""

    def tamper(exchange):
        if exchange.path == "/v1/models":
            return 200, json.dumps({"data": [{"id": "tiny"}]}), {}
        if "/chat/" not in exchange.path:
            return 404, "", {}
        return exchange.forward(logprobs=False, top_logprobs=None, **change(exchange.body))

    return tamper


def test_a_server_of_text_alone_gets_what_its_replies_allow(server):
    checks = STAGES, "is_parsed[auto]", "the_reply[whole]", "[top_k]", "[top_p]"
    with proxy(server.url, as_text_alone()) as url:
        results = results_of(url, *checks, **COMPARED)
    assert in_the_order_of(checks, results, "verdict") == ["pass", "pass", "pass", "not-run", "not-run"]
    assert "only a fault that changes the text shows" in " ".join(results[STAGES].notes)
    with proxy(server.url, as_text_alone(lambda body: {"frequency_penalty": 2})) as url:
        assert result_of(url, STAGES, **COMPARED).kind == "text"
    with proxy(server.url, editing('"finish_reason"', '"unknown"')) as url:
        assert result_of(url, STAGES, **COMPARED).verdict == "crashed"


def test_without_a_model_the_exact_stages_are_checked(server):
    checks = STAGES, "the_reply[whole]", "[top_k]"
    results = results_of(server.url, *checks, **COMPARED | {"reference": None})
    assert in_the_order_of(checks, results, "verdict") == ["pass", "pass", "not-run"]
    assert "scores" not in results[STAGES].reason


def test_a_drawn_schedule_is_shrunk_to_the_requests_that_matter(server):
    cancelled = []

    def tamper(exchange):
        """After a cancelled request, another one's prompt is read wrongly."""
        if exchange.body.get("stream"):
            cancelled.append(time.monotonic())
        elif exchange.body.get("cache_prompt"):
            time.sleep(0.02)
            if cancelled and time.monotonic() - cancelled[-1] < 0.15:
                cancelled.clear()
                return exchange.forward(prompt=[each + 1 for each in exchange.body["prompt"]])
        return None

    with proxy(server.url, tamper) as url:
        result = result_of(url, "drawn_schedule", **COMPARED | {"diagnose": 600})
    assert (result.verdict, "Each request agrees alone" in result.hint) == ("diverged", True)
    assert len(result.input["requests"]) <= 3


def test_an_adapter_is_checked_beside_its_base(file, tmp_path):
    (folder := tmp_path / "adapter").mkdir()
    lora.write_random(file.parent / "chat", folder)
    tensors = {name: each for name, each in load_file(folder / lora.WEIGHTS).items() if ".mlp." in name}
    save_file(tensors, folder / lora.WEIGHTS)
    writer = gguf.GGUFWriter(adapter := tmp_path / "adapter.gguf", "llama")
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", 16.0)
    for name, tensor in tensors.items():
        layer, part, side = re.search(r"(\d+)\.mlp\.(\w+)_proj\.lora_(.)", name).groups()
        writer.add_tensor(f"blk.{layer}.ffn_{part}.weight.lora_{side.lower()}", tensor.numpy())
    for write in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file):
        write()
    with chat_server(file, "--lora", adapter) as server:
        results = results_of(server.url, "adapter_", "prompts_match", lora=folder, **COMPARED)
        assert set(verdicts(results).values()) == {"pass"}, [each.reason for each in results.values()]
        with proxy(server.url, lambda each: each.forward(lora=[{"id": 0, "scale": 1}])) as url:
            assert "with the adapter" in result_of(url, "stays_in_its_rows", lora=folder, **COMPARED).hint
