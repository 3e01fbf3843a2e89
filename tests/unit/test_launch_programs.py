"""Launch commands as people type them: what is read, what is started, and what is never shown."""

import json
import os
import shlex

import pytest

from inferdiff.core.errors import DidNotStart, UsageError
from inferdiff.core.launch import Role, Use
from inferdiff.engines.commands import nearest_plain
from inferdiff.engines.server.launcher import Launcher
from inferdiff.engines.server.programs import PROGRAMS, read_command
from inferdiff.engines.server.served import Served

KEY = "s3cr3t-0123456789"
PORT = 4321


@pytest.fixture(autouse=True)
def bare_environment(monkeypatch, tmp_path):
    for name in [name for name in os.environ if any(program.reads(name) for program in PROGRAMS)]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)


def read(line):
    return read_command(shlex.split(line))


def without_access(launch):
    return launch.keeping(set(launch.settings) - set(launch.having(Role.ACCESS)))


def started(line):
    """All words of the command that is run, with its variables."""
    program, launch = read(line)
    launch = without_access(launch).with_settings(program.settings(program.on_loopback(PORT)))
    return [*(f"{name}={value}" for name, value in launch.variables.items()), *launch.arguments]


def plain(line):
    program, launch = read(line)
    launch = without_access(launch)
    return str(launch.changed(program.changes(launch)))


@pytest.mark.parametrize(
    ("line", "title", "model"),
    [
        ("./build/bin/llama-server -ngl 99 -m m.gguf", "llama-server", "m.gguf"),
        ("llama serve -hf org/m-GGUF:Q4_K_M", "llama-server", "org/m-GGUF:Q4_K_M"),
        ("LLAMA_ARG_MODEL=m.gguf numactl --interleave=all llama-server", "llama-server", "m.gguf"),
        ("taskset -c 0-3 env LLAMA_ARG_MODEL=a.gguf llama-server --model b.gguf", "llama-server", "b.gguf"),
        ("llama-server --models-dir models", "llama-server", None),
        ("vllm serve org/m -tp 2", "vLLM", "org/m"),
        ("vllm serve org/m --served-model-name llama-server", "vLLM", "org/m"),
        ("vllm serve --model=org/m", "vLLM", "org/m"),
        ("vllm serve --port 8000 org/m --enforce-eager", "vLLM", "org/m"),
        ("vllm serve --max-model-len=4096 org/m", "vLLM", "org/m"),
        ("vllm serve -O3 org/m", "vLLM", "org/m"),
        ("vllm serve --enable-prefix-caching org/m --served-model-name a b", "vLLM", "org/m"),
        ("conda run -n env python3 -m vllm.entrypoints.openai.api_server --model org/m", "vLLM", "org/m"),
        ("python -m sglang.launch_server --model org/m --tp 2", "SGLang", "org/m"),
        ("sglang serve org/m --mem-fraction 0.8", "SGLang", "org/m"),
        ("python -m mlx_lm server --model org/m", "mlx_lm.server", "org/m"),
        ("uvx --from mlx-lm==0.32.2 mlx_lm.server --mod org/m", "mlx_lm.server", "org/m"),
        ("OLLAMA_FLASH_ATTENTION=1 /usr/local/bin/ollama serve", "Ollama", None),
    ],
)
def test_the_program_and_its_model_are_found_and_the_plain_run_has_the_same(line, title, model):
    for command in line, plain(line):
        program, launch = read(command)
        assert (program.title, program.model_of(launch)) == (title, model)


def test_a_wrappers_own_words_stay_with_it():
    _, launch = read("A=1 nice env B=2 uv run --with vllm==0.33 vllm serve m")
    assert launch.variables == {"A": "1", "B": "2"}
    assert launch.arguments == ["nice", "uv", "run", "--with", "vllm==0.33", "vllm", "serve", "m"]


@pytest.mark.parametrize(
    ("line", "name", "role"),
    [
        ("llama-server --rope_freq_base 1", "--rope-freq-base", Role.CHANGES_MODEL),
        ("LLAMA_ARG_ROPE_SCALING_TYPE=yarn llama-server", "--rope-scaling", Role.CHANGES_MODEL),
        ("LLAMA_ARG_NO_JINJA=1 llama-server", "--no-jinja", Role.CHANGES_MODEL),
        ("llama-server -ctk q8_0", "--cache-type-k", Role.LOSSY),
        ("llama-server -ctk f16", "--cache-type-k", Role.OPTIMISATION),
        ("GGML_CUDA_FORCE_MMQ=1 llama-server", "GGML_CUDA_FORCE_MMQ", Role.UNKNOWN),
        ("CUDA_VISIBLE_DEVICES=1 llama-server", "CUDA_VISIBLE_DEVICES", Role.NEEDED),
        ("vllm serve m -O3", "--optimization-level", Role.OPTIMISATION),
        ("vllm serve m -cc.mode=3", "--compilation-config", Role.OPTIMISATION),
        ("vllm serve m --hf_overrides.rope_theta 5", "--hf-overrides", Role.CHANGES_MODEL),
        ("vllm serve m --kv-cache-dt=fp8", "--kv-cache-dtype", Role.LOSSY),
        ("vllm serve m -q fp8_per_block", "--quantization", Role.LOSSY),
        ("vllm serve m -q awq_marlin", "--quantization", Role.OPTIMISATION),
        ("vllm serve m --disable-prefix-caching", "--no-enable-prefix-caching", Role.OPTIMISATION),
        ("vllm serve m --of-tomorrow 1", "--of-tomorrow", Role.UNKNOWN),
        ("sglang serve m --tp 2", "--tp-size", Role.PLACEMENT),
        ("sglang serve m --json-model-override-args {}", "--json-model-override-args", Role.CHANGES_MODEL),
        ("mlx_lm.server --model m --kv-bits 4", "--kv-bits", Role.LOSSY),
        ("OLLAMA_KV_CACHE_TYPE=q8_0 ollama serve", "OLLAMA_KV_CACHE_TYPE", Role.LOSSY),
    ],
)
def test_each_spelling_gets_its_long_name_and_role(line, name, role):
    setting = read(line)[1].settings[-1]
    assert (setting.name, setting.role) == (name, role)


@pytest.mark.parametrize(
    ("base", "variables", "flags"),
    [
        ("llama-server -m m", "", f"--host 0.0.0.0 --port 80 --api-key {KEY} --connect --connect-code {KEY} -ag"),
        ("llama-server -m m", "", f"--api_key -{KEY} --api-key-file keys --tools all --ssl-key-file key.pem"),
        ("llama-server -m m", f"LLAMA_ARG_HOST=:: LLAMA_API_KEY={KEY} LLAMA_ARG_CONNECT=1 AIP_MODE=PREDICTION", ""),
        ("vllm serve m", f"VLLM_API_KEY={KEY} VLLM_HOST_IP=10.0.0.1", f"--host=0.0.0.0 --api-key {KEY} {KEY}2"),
        ("vllm serve m", "VLLM_NO_USAGE_STATS=0", f"--ho 0.0.0.0 --po 80 --api {KEY} --ud /tmp/s --grpc"),
        ("vllm serve m", "", "--otlp-traces-endpoint collector:4317 --kv-events-config.endpoint tcp://*:5557"),
        ("sglang serve m", "SGLANG_GRPC_PORT=1", f"--hos 0.0.0.0 --api-key={KEY} --admin-api-key {KEY} --enable-trace"),
        ("mlx_lm.server --model m", "", "--ho 0.0.0.0 --po 80"),
        ("ollama serve", f"OLLAMA_HOST=0.0.0.0 OLLAMA_NO_CLOUD=0 OLLAMA_API_KEY={KEY} LLAMA_ARG_CONNECT=1", ""),
    ],
)
def test_nothing_for_access_reaches_the_server(base, variables, flags, monkeypatch):
    bare = started(base)
    assert any(word.endswith(("127.0.0.1", f"127.0.0.1:{PORT}")) for word in bare)
    assert started(f"{variables} {base} {flags}") == bare
    assert KEY not in str(read(f"{variables} {base} {flags}")[1])
    for assignment in variables.split():
        monkeypatch.setenv(*assignment.split("="))
    assert started(base) == bare


def test_no_host_is_not_taken_for_the_opposite_of_host():
    assert "--no-host" in started("llama-server -m m --no-host")


@pytest.mark.parametrize(
    "line",
    [
        f"HF_TOKEN={KEY} vllm serve m",
        f"env AWS_SECRET_ACCESS_KEY={KEY} vllm serve s3://bucket/m",
        f"VLLM_API_KEY_STAGING={KEY} vllm serve m",
        f"BACKEND_TOKEN={KEY} vllm serve m",
        f"vllm serve m --hf-tok {KEY}",
        f"vllm serve m --hf_token={KEY}",
        f"vllm serve m --model-loader-extra-config.password {KEY}",
        f"""vllm serve m --model-loader-extra-config '{{"access_token": "{KEY}"}}'""",
        f"llama-server -hf org/m -hft {KEY}",
        f"llama-server -mu https://me:{KEY}@example.com/m.gguf",
        f"llama-server -mu https://example.com/m.gguf?signature={KEY}",
        f"sglang serve m --ssl-keyfile-password {KEY}",
        f"HTTPS_PROXY=http://me:{KEY}@proxy ollama serve",
    ],
)
def test_a_secret_is_known_and_never_shown(line):
    _, launch = read(line)
    assert any(KEY in secret for secret in launch.secrets)
    assert KEY not in f"{launch} {launch.shown}"


@pytest.mark.parametrize(
    "line",
    [
        "llama-server -m m --override-kv tokenizer.ggml.add_bos_token=bool:false --api-key-file keys",
        """llama-server -m m --chat-template-kwargs '{"eos_token": "</s>"}'""",
        "vllm serve m --think-end-token x",
    ],
)
def test_a_token_of_the_vocabulary_is_no_secret(line):
    assert str(read(line)[1]) == line


@pytest.mark.parametrize(("command", "model"), [("vllm serve", "model"), ("sglang serve", "model-path")])
def test_a_config_file_becomes_flags_that_the_command_overrides(command, model, tmp_path):
    lines = [f"{model}: org/m", "host: 0.0.0.0", f"api-key: {KEY}", "dtype: float16", "trust-remote-code: true"]
    (tmp_path / "c.yaml").write_text("\n".join(lines))
    typed = f"{command} --{model} org/m --trust-remote-code --dtype bfloat16"
    assert started(f"{command} --config c.yaml --dtype bfloat16") == started(typed)
    assert KEY not in str(read(f"{command} --config c.yaml")[1])
    for line in f"{command} org/other --config=c.yaml", f"{command} --config c.yaml org/other":
        assert ("org/other" in started(line), "org/m" in started(line)) == (True, False)


def test_vllms_config_file_has_lists_json_and_switches(tmp_path):
    lines = ["served_model_name: [a, b]", "hf-overrides: {x: 1}", "enforce-eager: false", "disable-log-stats: false"]
    (tmp_path / "c.yaml").write_text("\n".join(lines))
    _, launch = read("vllm serve m --config c.yaml")
    assert str(launch) == """vllm serve m --served_model_name a b --hf-overrides '{"x": 1}' --no-enforce-eager"""


@pytest.mark.parametrize(
    ("line", "says"),
    [
        ("docker run image llama-server -m m", "under docker"),
        ("sudo -E ollama serve", "under sudo"),
        ("env -i llama-server", "env may only set variables"),
        ("llama-server -m m &", "no shell reads it"),
        ("vllm serve --port 80", "names no model"),
        ("vllm serve m --nnodes 2", "several nodes"),
        ("vllm serve m --distributed-executor-backend ray", "With Ray"),
        ("sglang serve m --use-ray", "With Ray"),
        ("vllm serve --config missing.yaml", "No such file"),
        ("vllm serve --config broken.yaml", "no YAML mapping"),
        ("mlx_lm.server --port 80", "with --model"),
        ("llama-server --models-preset presets.ini", "presets.ini sets connect"),
    ],
)
def test_a_command_that_cannot_be_run_safely_is_refused(line, says, tmp_path):
    (tmp_path / "broken.yaml").write_text(f"api-key: [{KEY}")
    (tmp_path / "presets.ini").write_text("[m]\nc = 512\nconnect = true\n")
    with pytest.raises(UsageError, match=says) as refusal:
        read(line)
    assert KEY not in str(refusal.value)


def test_llama_cpps_own_config_file_may_have_an_address_but_no_key(tmp_path):
    (tmp_path / "llama.cpp").mkdir()
    file = tmp_path / "llama.cpp/config.ini"
    file.write_text("[*]\nhost = 0.0.0.0\nngl = 99\n")
    assert "127.0.0.1" in started("llama-server -m m")
    file.write_text(f"[*]\nLLAMA_API_KEY = {KEY}\n")
    with pytest.raises(UsageError, match="sets LLAMA_API_KEY"):
        read("llama-server -m m")


@pytest.mark.parametrize(
    ("line", "has", "lacks"),
    [
        ("llama-server -m m -fa on -ctv q8_0 -ngl 99 -c 512", "-c 512|--flash-attn off|--device none", "-ctv|-ngl"),
        ("llama-server -m m -fa -c 512", "-c 512", "-fa|--flash-attn"),
        ("vllm serve m --enable-auto-tool-choice --tool-call-parser x", "--enable-auto-tool-choice|-parser x", "-O"),
        ("vllm serve m --enable-chunked-prefill --max-num-batched-tokens 64", "--no-enable-chunked", "batched"),
        ("vllm serve m --enable-log-requests --enable-log-outputs", "--enforce-eager", "--enable-log"),
        ("sglang serve m --speculative-algorithm EAGLE --speculative-num-steps 3", "--disable-radix", "speculative"),
        ("mlx_lm.server --model m --draft-model d --kv-bits 4", "--decode-concurrency 1", "draft|kv-bits"),
        ("OLLAMA_FLASH_ATTENTION=1 OLLAMA_KV_CACHE_TYPE=q4_0 ollama serve", "OLLAMA_FLASH_ATTENTION=0", "q4_0"),
    ],
)
def test_the_plain_run_drops_together_what_only_works_together(line, has, lacks):
    command = plain(line)
    assert [part for part in has.split("|") if part not in command] == []
    assert [part for part in lacks.split("|") if part in command] == []


@pytest.mark.parametrize("program", PROGRAMS, ids=lambda program: program.title)
def test_a_table_has_each_name_once_and_knows_its_own_plain_run(program):
    names = [name for row in program.flags for spellings in row.spellings for name in spellings]
    assert len(names) == len(set(names))
    own = [setting for line in (*program.plain.values(), program.reordered) for setting in program.settings(line)]
    assert [setting.name for setting in own if setting.role not in (Role.OPTIMISATION, Role.PLACEMENT)] == []


@pytest.mark.parametrize(
    ("line", "flags"),
    [
        (
            "LLAMA_ARG_TOP_K=20 llama-server --temp 1 --temperature 0.6 --seed 1",
            {"--temp": {"temperature": 0.6}, "--top-k": {"top_k": 20}},
        ),
        ("llama-server --top-k -1 --temp hot", {"--top-k": {"top_k": 0}}),
        ("mlx_lm.server --model m --min-p=0.1", {"--min-p": {"min_p": 0.1}}),
        ("vllm serve m --override-generation-config.top_k 5", {"--override-generation-config": {"top_k": 5}}),
        ("vllm serve m --generation-config auto", {}),
    ],
)
def test_sampler_flags_are_read_as_settings(line, flags):
    program, launch = read(line)
    assert program.sampler_flags(launch) == flags


def test_vllm_without_the_models_generation_config_is_neutral_but_for_its_overrides():
    overrides = json.dumps({"temperature": 0.6, "max_new_tokens": 9})
    program, launch = read(f"vllm serve m --generation-config vllm --override-generation-config '{overrides}'")
    launch = launch.changed(program.without_unmodelled_samplers(launch))
    flags = program.sampler_flags(launch)
    assert launch.value_of("--override-generation-config") == '{"temperature": 0.6}'
    assert (flags["--generation-config"]["top_p"], "temperature" in flags["--generation-config"]) == (1.0, False)


def test_mlxs_cache_is_lossy_on_short_texts_only_if_it_is_quantized_from_the_start():
    def use(flags):
        return read(f"mlx_lm.server --model m {flags} --kv-bits 4")[1].settings[-1].use

    assert (use(""), use("--quantized-kv-start 0")) == (Use.OTHER, Use.ANY)


@pytest.mark.parametrize("line", ["llama-server -m m -ngl 99", "ollama serve"])
def test_weights_that_do_not_fit_into_ram_keep_the_plain_run_off_the_cpu(line):
    program, typed = read(line)
    _, on_the_cpu = read(plain(line))
    small, huge = (Served("URL", "URL", "m", program.title, size=size) for size in (10**6, 10**15))
    assert (program.lacks_room(small, on_the_cpu), program.lacks_room(huge, typed)) == (None, None)
    assert "do not fit" in program.lacks_room(huge, on_the_cpu)


def plain_context(folder, config, limit, start=lambda launch, purpose: None):
    """The plain run of a vLLM whose model has this config, and whose command limits its context."""
    (folder / "config.json").write_text(json.dumps(config))
    program, launch = read(f"vllm serve {folder} --max-model-len {limit} -tp 2")
    launcher = Launcher(program, folder, 1.0, plain_context=8192)
    launcher._first_served = program.known(Served("", "", "", "", context=limit), launch)
    return nearest_plain(launch, launcher.changes(launch), start)


@pytest.mark.parametrize(
    ("config", "limit", "expected"),
    [
        ({"max_position_embeddings": 6000}, 2048, 6000),
        ({"text_config": {"max_position_embeddings": 131072}}, 2048, 8192),
        ({"max_position_embeddings": 131072}, 32768, 8192),
        ({"max_position_embeddings": 131072, "original_max_position_embeddings": 4096}, 4096, 4096),
        ({}, 2048, 2048),
    ],
    ids=["the model's own", "at most the checks'", "shorter", "LongRoPE", "unknown"],
)
def test_the_plain_run_has_another_context_than_the_users_unless_that_changes_the_model(
    config, limit, expected, tmp_path
):
    assert plain_context(tmp_path, config, limit).launch.value_of("--max-model-len") == str(expected)


def test_a_plain_run_that_does_not_fit_first_gives_up_its_longer_context(tmp_path):
    def start(launch, purpose):
        if launch.value_of("--max-model-len") != "2048":
            raise DidNotStart("out of memory")

    nearest = plain_context(tmp_path, {"max_position_embeddings": 6000}, 2048, start)
    assert [change.what for change in nearest.kept] == ["--max-model-len 2048"]
