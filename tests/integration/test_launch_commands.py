"""`inferdiff check -- COMMAND` with a real llama-server and a tiny chat model."""

import functools
import shlex
import signal
import subprocess
import sys

import psutil
import pytest
from safetensors.torch import load_file, save_file

import converted
from inferdiff.cli import main
from inferdiff.core.results import read_results
from inferdiff.models.tiny import write_tiny
from serving import chat_file
from without_torch import ATTEMPT, without_torch

pytestmark = pytest.mark.slow
HARMLESS = "-t 1 -c 2048 -np 2 -fa on -b 256 -ub 128 --temp 0.6 --jinja --metrics --no-webui"
WRONG_ROPE = "--rope-freq-base 100"
ENGINE = "--against engine --suite launch"
KEY = "sk-0123456789abcdefghij"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return chat_file(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def server():
    return converted.worker("llamacpp").with_name("llama-server")


@pytest.fixture
def check(server, model, tmp_path):
    def run(options, flags, program=server):
        out = tmp_path / "out"
        command = [str(program), "-m", str(model), *shlex.split(flags)]
        code = main(["check", "--out", str(out), *shlex.split(options), "--", *command])
        assert servers_below(psutil.Process()) == []
        results = read_results(out)[0] if (out / "results.jsonl").exists() else []
        return code, results

    return run


def servers_below(process):
    return [child for child in process.children(recursive=True) if child.name() == "llama-server"]


def findings(results):
    return [result for result in results if result.is_finding]


def starts(results):
    return max(result.details.get("starts", 0) for result in results)


def test_harmless_flags_are_green_on_every_path(check):
    code, results = check(ENGINE, HARMLESS)
    assert (code, {result.verdict for result in results}, starts(results)) == (0, {"pass"}, 3)
    assert all(record["against"] == "the engine's plain run" for result in results for record in result.compared)


@pytest.mark.parametrize(
    ("options", "against"),
    [(ENGINE, "engine"), ("--check prompts_match --check reply_is_right", "model")],
    ids=["engine", "model"],
)
def test_each_wrong_flag_is_one_finding_that_names_it_alone(options, against, check):
    code, results = check(options, f"{HARMLESS} {WRONG_ROPE} --chat-template gemma")
    named = sorted(finding.diagnosis["flags"] for finding in findings(results))
    assert (code, named, results[0].run["against"]) == (1, [["--chat-template"], ["--rope-freq-base"]], against)
    first, second = findings(results)
    assert first.details["starts"] <= 8
    assert second.diagnosis["right_command"].endswith(HARMLESS)
    for finding in first, second:
        flags = [word for word in finding.diagnosis["shortest_command"].split() if word.startswith("-")]
        assert flags == ["-m", "-t", "-c", *finding.diagnosis["flags"]]


def test_an_accepted_flag_is_part_of_the_reference_and_hides_no_other(check):
    accepting = "--suite launch --accept flag:rope-freq-base --check plain_run[text]"
    code, [result] = check(accepting, f"{HARMLESS} {WRONG_ROPE}")
    assert (code, result.run["against"], WRONG_ROPE in result.details["plain_command"]) == (0, "engine", True)
    code, [result] = check(accepting, f"{HARMLESS} {WRONG_ROPE} --rope-scale 2")
    assert (code, result.diagnosis["flags"]) == (1, ["--rope-scale"])


def test_caches_of_8_and_4_bits_get_costs_that_differ_and_a_budget_applies(check):
    def cost(bits, budget=""):
        code, [result] = check(f"{ENGINE} --check lossy {budget}", f"{HARMLESS} -ctk q{bits}_0 -ctv q{bits}_0")
        return code, result, result.details["cost"]["figures"]["kl"]

    code, _, fine = cost(8)
    assert code == 0
    code, result, coarse = cost(4, f"--budget kl={fine['high']:f}")
    assert fine["high"] < coarse["low"]
    assert (code, result.kind, result.diagnosis["flags"]) == (1, "loss", ["--cache-type-k", "--cache-type-v"])


def test_a_ruinous_cost_is_a_finding_without_a_budget_and_names_its_flag(server, tmp_path):
    """Each key has a large channel that no query reads, as in Qwen2. It takes all four bits of its block."""
    write_tiny("heads64", 0, tmp_path / "model")
    weights = load_file(tmp_path / "model/model.safetensors")
    for name, values in weights.items():
        for projection, factor in ("k_proj", 100), ("q_proj", 0):
            if projection in name:
                values[31::32] *= factor
    weights["model.norm.weight"] *= 4  # so that it is as sure of its tokens as a trained model
    save_file(weights, tmp_path / "model/model.safetensors", {"format": "pt"})
    model = converted.gguf_of(tmp_path / "model", tmp_path / "outliers.gguf")
    command = [str(server), "-m", str(model), *HARMLESS.split(), "-ctk", "q4_0", "-ctv", "q4_0"]
    assert main(["check", "--out", str(tmp_path / "out"), *ENGINE.split(), "--check", "lossy", "--", *command]) == 1
    [result], _ = read_results(tmp_path / "out")
    assert (result.kind, result.diagnosis["flags"]) == ("ruin", ["--cache-type-k"])


def test_an_old_release_gets_the_nearest_plain_run_that_it_takes(check):
    old = converted.oldest_llama_cpp().with_name("llama-server")
    code, [result] = check(f"{ENGINE} --check plain_run[text]", f"-t 1 -c 2048 {WRONG_ROPE}", program=old)
    assert (code, result.diagnosis["flags"]) == (1, ["--rope-freq-base"])
    assert "The plain run keeps" in result.details["plain_caveat"]


def wrapper(server, folder, condition):
    """The real server behind a script that ends as if out of memory, unless its arguments meet the condition."""
    script = folder / "llama-server"
    lines = ["#!/bin/sh", f'case "$*" in {condition}) exec {server} "$@";; esac', "echo error: out of memory", "exit 1"]
    script.write_text("\n".join(lines))
    script.chmod(0o755)
    return script


def test_a_run_whose_plain_run_never_starts_has_no_verdict(check, server, tmp_path, capsys):
    picky = wrapper(server, tmp_path, "*--metrics*")
    code, results = check("--against engine", HARMLESS, program=picky)
    assert (code, any(result.judges_the_output for result in results)) == (2, True)
    assert "The comparison with the plain run got no verdict: no plainer command" in capsys.readouterr().out


def test_a_command_that_fits_only_with_its_lossy_flag_says_how_to_keep_it(check, server, tmp_path):
    needs_it = wrapper(server, tmp_path, "*q8_0*")
    code, [result] = check(f"{ENGINE} --check lossy --windows 1", f"{HARMLESS} -ctk q8_0", program=needs_it)
    assert (code, result.details["starts"]) == (2, 2)
    assert result.reason.endswith("add --accept flag:cache-type-k")


def test_a_command_that_does_not_start_gets_the_servers_own_error(check, capsys):
    assert check(ENGINE, f"--no-such-flag --api-key {KEY}") == (2, [])
    assert "invalid argument: --no-such-flag" in capsys.readouterr().err


def test_no_key_reaches_any_output(check, tmp_path, capsys):
    code, _ = check(f"{ENGINE} --check template", f"{HARMLESS} --api-key {KEY} -hft {KEY[3:]} --chat-template gemma")
    written = [file.read_text() for file in (tmp_path / "out").rglob("*") if file.is_file()]
    assert code == 1
    assert not any(KEY[3:] in text for text in (*capsys.readouterr(), *written))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=["ctrl-c", "kill"])
def test_the_server_listens_on_loopback_alone_and_ends_with_the_run(number, server, model, tmp_path):
    command = [server, "-m", model, "-t", "1", "--host", "0.0.0.0", "--port", "1"]
    arguments = [sys.executable, "-m", "inferdiff", "check", "--against", "engine", "--out", tmp_path, "--", *command]
    heed_ctrl_c = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a background job ignores it
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True, preexec_fn=heed_ctrl_c) as run:
        assert any("It answers after" in line for line in run.stderr)
        [started] = servers_below(psutil.Process(run.pid))
        listening = {own.laddr.ip for own in started.net_connections() if own.status == psutil.CONN_LISTEN}
        run.send_signal(number)
        run.stderr.read()
    psutil.wait_procs([started], timeout=10)
    assert listening == {"127.0.0.1"}
    assert not started.is_running() or started.status() == psutil.STATUS_ZOMBIE
    assert run.returncode == (2 if number == signal.SIGINT else -number)


SAMPLER = "-t 1 -c 2048 --temp 1.4 --top-k 3 --repeat-penalty 1.3"
UNMODELLED = """--grammar 'root ::= "a"' --logit-bias 40+9 -n 2 --mirostat 2"""


@pytest.mark.parametrize(
    "options",
    ["--against engine --check plain_run[decoding]", "--check temperature_zero --check reply_is_right"],
    ids=["engine", "model"],
)
def test_sampler_flags_are_tested_and_those_without_a_model_raise_no_alarm(options, check):
    code, results = check(f"{options} --check defaults_are", f"{SAMPLER} --seed 7 {UNMODELLED}")
    [defaults] = [result for result in results if "defaults_are" in result.check]
    assert (code, defaults.verdict) == (0, "pass")
    assert defaults.details["tested_flags"] == ["--repeat-penalty", "--temp", "--top-k"]


def test_a_server_that_ignores_its_temperature_is_found(check, server, tmp_path):
    deaf = tmp_path / "llama-server"
    deaf.write_text(f'#!/bin/sh\nexec {shlex.quote(str(server))} "$@" --temp 0.8\n')
    deaf.chmod(0o755)
    code, [result] = check("--against engine --check defaults_are", SAMPLER, program=deaf)
    assert (code, result.kind, result.diagnosis["flags"]) == (1, "defaults", ["--temp"])


def test_weights_that_do_not_fit_into_ram_stay_where_they_are_in_the_plain_run(check, monkeypatch):
    monkeypatch.setattr("inferdiff.models.memory.free_bytes", lambda device: 1000)
    code, [result] = check(f"{ENGINE} --check plain_run[text]", HARMLESS)
    assert (code, "--device" in result.details["plain_command"]) == (0, False)
    assert "keeps the GPU" in result.details["plain_caveat"]
    assert "do not fit" in result.details["plain_caveat"]


def test_without_torch_the_engine_is_the_reference_however_short_the_time(server, model, tmp_path):
    command = [server, "-m", model, *HARMLESS.split(), *WRONG_ROPE.split()]
    ended = without_torch("inferdiff", "check", "--minutes", 0.001, "--out", "out", "--", *command, cwd=tmp_path)
    results, _ = read_results(tmp_path / "out")
    assert (ended.returncode, ATTEMPT in ended.stdout) == (1, False), ended.stdout
    assert "torch and transformers are not installed" in ended.stdout
    assert results[0].suite == "sense"
    assert "launch" in {finding.suite for finding in findings(results)}


def test_a_run_against_the_engine_imports_no_torch_where_it_is_installed(server, model, tmp_path):
    arguments = ["check", *ENGINE.split(), "--check", "template", "--", server, "-m", model, *HARMLESS.split()]
    command = [sys.executable, "-X", "importtime", "-m", "inferdiff", *arguments]
    ended = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in ended.stderr.splitlines()}
    assert (ended.returncode, imported & {"numpy", "torch", "transformers"}) == (0, {"numpy"})
