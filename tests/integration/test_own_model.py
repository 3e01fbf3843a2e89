"""What is checked is the model that the user has, with its files as they were meant."""

import json
import shlex
import subprocess
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import safetensors.torch
import torch
import transformers

import converted
import inferdiff
from helpers import result_of, session_of
from inferdiff.cli import main
from records import refusal, stored
from releases import transformers_at
from reproducing import command_of, shell_exits

PROMPTS, METADATA, CONFIG = "prompts_match_the_reference", "metadata_match_the_original", "config_is_loaded_as_written"
LLAMA3 = {"rope_type": "llama3", "rope_theta": 1e4, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 64}


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.mark.parametrize("engine", ["transformers", "ctranslate2"])
@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"num_hidden_layers": 2}, "unused: the model that its config.json describes has no place for 18 tensors"),
        ({"intermediate_size": 8}, "model.layers.0.mlp.down_proj.weight has the shape"),
    ],
)
def test_weights_that_do_not_fit_the_config_are_named(change, said, engine, tiny_folder):
    edit((folder := tiny_folder()) / "config.json", **change)
    assert said in session_of(folder, PROMPTS, engines=[engine]).error


def test_buffers_that_old_releases_stored_are_no_unused_weights(tiny_folder):
    file = (folder := tiny_folder()) / "model.safetensors"
    old = {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8)}
    safetensors.torch.save_file(safetensors.torch.load_file(file) | old, file, {"format": "pt"})
    assert session_of(folder, PROMPTS).summary.exit_code == 0


def test_a_model_with_remote_code_is_checked_and_gets_no_verdict(tiny_folder):
    edit((folder := tiny_folder("bpe")) / "config.json", auto_map={"AutoModelForCausalLM": "modeling_acme.Acme"})
    (folder / "modeling_acme.py").write_text("raise SystemExit('this must never run')")
    summary = session_of(folder, PROMPTS).summary
    assert (summary.counts["pass"], summary.exit_code) == (1, 2)
    assert "names modeling_acme.Acme as its AutoModelForCausalLM" in summary.headline
    assert session_of(folder, suites=["tokenization"]).summary.exit_code == 0
    edit(folder / "config.json", model_type="acme")
    assert "has remote code" in session_of(folder, PROMPTS).error


def test_remote_code_runs_only_where_it_is_trusted(tiny_folder, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    classes = {"AutoModelForCausalLM": "modeling_acme.Acme", "AutoConfig": "modeling_acme.AcmeConfig"}
    edit((folder := tiny_folder()) / "config.json", auto_map=classes, model_type="acme")
    code = "import transformers\nclass AcmeConfig(transformers.LlamaConfig):\n    model_type = 'acme'\n"
    code += "class Acme(transformers.LlamaForCausalLM):\n    config_class = AcmeConfig\n"
    (folder / "modeling_acme.py").write_text(code)
    assert session_of(folder, PROMPTS, trust_remote_code=True).summary.exit_code == 0
    assert "--trust-remote-code" in session_of(folder, PROMPTS).error
    code += "    def __init__(self, config):\n        super().__init__(config)\n"
    code += "        self.lm_head.register_forward_hook(lambda _, x, y: y * float('nan'))\n"
    (folder / "modeling_acme.py").write_text(code)
    assert main(["check", str(folder), "--check", PROMPTS, "--trust-remote-code", "--out", str(tmp_path / "out")]) == 1
    assert inferdiff.replay(stored(tmp_path / "out")[0]) == 1
    (tmp_path / "pyproject.toml").write_text("[tool.inferdiff]\ntrust-remote-code = true\n")
    monkeypatch.chdir(tmp_path)
    capsys.readouterr()
    assert "trust-remote-code" in refusal(capsys, "check", str(folder))


def test_a_fine_tune_whose_vocabulary_grew_and_was_padded_is_checked(tiny_folder, llama_python):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder := tiny_folder("bpe"))
    tokenizer.add_tokens(["<tool>", "</tool>"], special_tokens=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    model.resize_token_embeddings(len(tokenizer), pad_to_multiple_of=64)
    tokenizer.save_pretrained(folder)
    model.save_pretrained(folder)
    checks = PROMPTS, "metadata_match", "ids_match", "runtime_equals", "weights_lose"
    for name in (folder, f"{folder}::q8_0"):
        assert session_of(name, *checks[:: 1 if "::" in str(name) else 9], dtype=None).summary.exit_code == 0


@pytest.mark.parametrize(
    "text", ['{"eos_token_id": [2, 5],}', '{"eos_token_id": "</s>"}', "[]", "[" * 1000, f'{{"top_k": {"9" * 5000}}}']
)
def test_a_broken_generation_config_is_named(text, tiny_folder):
    ((folder := tiny_folder()) / "generation_config.json").write_text(text)
    assert "generation_config.json" in session_of(folder, PROMPTS).error


def test_settings_that_no_check_applies_are_listed(tiny_folder):
    edit((folder := tiny_folder()) / "generation_config.json", do_sample=True, repetition_penalty=1.3)
    session = session_of(folder, PROMPTS)
    assert session.summary.exit_code == 0
    assert "generation_config.json: do_sample=true, repetition_penalty=1.3" in session.text


@pytest.mark.slow
@pytest.mark.parametrize("lost", ["end token", "RoPE base"])
def test_the_advice_mends_the_file(lost, tiny_folder, tmp_path, llama_python):
    folder = tiny_folder("bpe", rope_parameters={"rope_type": "default", "rope_theta": 5e5})
    metadata = {"llama.rope.freq_base": None} if lost == "RoPE base" else {}
    file = converted.gguf_of(folder, tmp_path / "my model.gguf", metadata=metadata)
    if lost == "end token":
        ends = json.loads((folder / "config.json").read_text())["eos_token_id"]
        edit(folder / "generation_config.json", eos_token_id=[ends, 300])
    summary = session_of(file, METADATA, PROMPTS, reference=str(folder), diagnose=0).summary
    [finding] = summary.findings
    assert ("runs past 300" if lost == "end token" else "RoPE base is not set") in finding.lead.reason
    tool, *arguments = shlex.split(finding.lead.hint.partition("the same weights: ")[2])
    subprocess.run([Path(llama_python).with_name(tool), *arguments], check=True, capture_output=True)
    assert session_of(arguments[-2], METADATA, PROMPTS, reference=str(folder)).summary.exit_code == 0


def test_ctranslate2_is_told_to_be_given_every_end_token(tiny_folder):
    edit((folder := tiny_folder()) / "generation_config.json", eos_token_id=[2, 5])
    result = result_of(folder, METADATA, engines=["ctranslate2"])
    assert ("end-token" in result.tags, "Pass them all as end_token" in result.hint) == (True, True)


def test_rope_scaling_is_compared_by_its_values(tiny_folder, tmp_path):
    right, wrong = (tiny_folder(name=f"x{each}", rope_parameters=LLAMA3 | {"factor": each}) for each in (32.0, 8.0))
    for folder, verdict in ((right, "pass"), (wrong, "diverged")):
        result = result_of(converted.ctranslate2_of(folder, tmp_path / verdict), METADATA, reference=str(right))
        assert result.verdict == verdict
    assert "RoPE scaling factor is 8 at frequency 8 of 8" in result.reason


@pytest.mark.slow
def test_the_table_of_llamacpps_converter_is_compared_by_its_values(tmp_path):
    folder = converted.from_hub("HuggingFaceTB/SmolLM2-135M-Instruct", tmp_path / "model")
    small = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "head_dim": 16}
    edit(folder / "config.json", **small, num_attention_heads=2, num_key_value_heads=2, rope_theta=1e4)
    scaling = LLAMA3 | {"original_max_position_embeddings": 8192}  # the converter takes no other from here
    edit(folder / "config.json", rope_scaling=scaling | {"factor": 8.0})
    written = (folder / "config.json").read_text()
    transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(folder)).save_pretrained(
        folder
    )
    (folder / "config.json").write_text(written)
    as_in_transformers_4 = partial(json.loads, written)
    with mock.patch.object(transformers.LlamaConfig, "to_dict", side_effect=as_in_transformers_4):
        file = converted.by_llama_cpp(folder, tmp_path / "model.gguf", "--outtype", "f32")
    assert (result := result_of(file, METADATA, reference=str(folder))).verdict == "pass", result.reason
    edit(folder / "config.json", rope_scaling=scaling | {"factor": 32.0})
    assert "is 8 at frequency 8 of 8 (rope_freqs.weight)" in result_of(file, METADATA, reference=str(folder)).reason


@pytest.mark.slow
def test_a_rope_base_that_a_release_does_not_read_is_a_finding(tiny_folder):
    folder = tiny_folder(rope_parameters={"rope_type": "default", "rope_theta": 5e5})
    assert result_of(folder, CONFIG).verdict == "pass"
    old = result_of(folder, CONFIG, python=transformers_at("4.57.6"))
    assert "RoPE base is 500000 (rope_parameters.rope_theta), and transformers 4.57.6 loads 10000" in old.reason
    edit(folder / "config.json", rope_theta=5e5)
    assert result_of(folder, CONFIG, python=transformers_at("4.57.6")).verdict == "pass"


@pytest.mark.slow
def test_chunked_prefill_is_judged_on_transformers_4(python_with, tmp_path):
    python, options = transformers_at("4.57.6"), {"profile": "sweep", "diagnose": 0}
    healthy = result_of("tiny:llama", "chunked_prefill", python=python, **options)
    assert (healthy.verdict, healthy.positions > 0) == ("pass", True)
    forgetful = """
from transformers import GenerationMixin
real = GenerationMixin._prefill_chunking

def faulty(self, *arguments, **keywords):
    found = real(self, *arguments, **keywords)
    found["past_key_values"].layers[0].values.zero_()
    return found

GenerationMixin._prefill_chunking = faulty
"""
    planted = result_of("tiny:llama", "chunked_prefill", python=python_with(forgetful, python), **options)
    assert planted.verdict == "diverged"
    command = command_of(planted, tmp_path)
    shell_exits(1, command)
    python_with("", python)
    shell_exits(0, command)


def test_auto_tokenizer_must_decode_as_its_file(tiny_folder, monkeypatch):
    folder = tiny_folder("bpe")
    assert result_of(folder, "auto_tokenizer_decodes").verdict == "pass"
    backend = transformers.TokenizersBackend
    monkeypatch.setattr(backend, "_decode", lambda *given, real=backend._decode, **more: real(*given, **more).strip())
    result = result_of(folder, "auto_tokenizer_decodes", diagnose=0)
    assert result.kind == "text"
    stripping = "import transformers\nown = transformers.TokenizersBackend\nreal = own._decode\n"
    stripping += "own._decode = lambda *given, **more: real(*given, **more).strip()\n"
    command = command_of(result, folder.parent)
    shell_exits(1, command, first=stripping)
    shell_exits(0, command)
