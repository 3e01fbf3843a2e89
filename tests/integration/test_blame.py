"""One cause is one finding, and it names the part that is at fault."""

import json

import pytest
import torch

import converted
import faults
from helpers import result_of, session_of
from inferdiff.report.loss import quantized_models
from serving import llama_server, tiny_file

pytestmark = pytest.mark.usefixtures("briefly")


@pytest.mark.slow
@pytest.mark.parametrize("diagnose", [0, 3])
def test_a_servers_wrong_rope_base_is_one_finding(diagnose, tmp_path):
    with llama_server(tiny_file("llama", tmp_path), "--rope-freq-base", 5000) as wrong:
        summary = session_of(wrong.url, reference="tiny:llama", dtype=None, diagnose=diagnose).summary
    assert (summary.counts["diverged"] >= 6, len(summary.findings)) == (True, 1)


def test_a_fault_of_every_path_is_one_finding():
    checks = ("prompts_match", "[dynamic]", "[static]")
    summary = session_of("tiny:llama", *checks, plant=faults.rope_frequencies_1_percent_high, diagnose=0).summary
    assert (summary.counts["diverged"], len(summary.findings)) == (3, 1)


@pytest.mark.slow
def test_a_wrong_field_is_no_bug_of_the_runtime_or_the_weights(tiny_folder, tmp_path, quantize):
    folder = tiny_folder("bpe")
    file = quantize(converted.gguf_of(folder, tmp_path / "model.gguf", metadata={"llama.rope.freq_base": 500.0}))
    checks = ("metadata_match", "runtime_", "weights_lose")
    session = session_of(file, *checks, reference=str(folder), dtype=None, diagnose=0)
    [[model]] = quantized_models(session.summary.results).values()
    assert model.verdicts == {"runtime": "not judged", "weights": "right", "metadata": "bug"}
    assert len(session.summary.findings) == 1
    assert "runtime not judged, weights right, metadata bug" in session.text


@pytest.mark.slow
def test_a_fine_tunes_drifted_tokenizer_is_not_the_engines_fault(tmp_path):
    folder = converted.from_hub("HuggingFaceTB/SmolLM2-135M-Instruct", tmp_path / "tuned")
    file = converted.by_llama_cpp(folder, tmp_path / "vocabulary.gguf", "--vocab-only")
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    tokenizer["pre_tokenizer"] = tokenizer["pre_tokenizer"]["pretokenizers"][-1]  # as saving it with 5.27 does
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    result = result_of(file, "ids_match[code]", reference=str(folder), diagnose=600)
    assert "drifted-tokenizer" in result.tags
    assert "llama.cpp is not at fault" in result.hint


@pytest.mark.slow
def test_the_safe_compute_types_are_named(monkeypatch):
    torch.ones(64, 64) @ torch.ones(64, 64)  # torch's MKL must not read the variable
    monkeypatch.setenv("CT2_USE_MKL", "1")  # which offers int16 on any x86 CPU
    options = {"engines": ["ctranslate2"], "dtypes": ["float32", "int16"], "profile": "sweep", "diagnose": 0}
    session = session_of("distilbert/distilgpt2", "prompts_match", "[dynamic]", **options)
    [finding] = session.summary.findings
    assert (session.summary.exit_code, finding.first.known["id"]) == (1, "ctranslate2-int16-clips")
    assert "float32 is right as far as tested; avoid int16, which clips" in session.text


@pytest.mark.parametrize(
    ("model", "engine", "issue"),
    [
        ("tiny:mistral", "ctranslate2", "ctranslate2-prompt-past-window ctranslate2-pass-past-window"),
        ("tiny:phi3", "ctranslate2", "ctranslate2-phi3-unscaled-rope"),
        pytest.param("tiny:mistral", "llamacpp", "llamacpp-mistral-window", marks=pytest.mark.slow),
    ],
)
def test_a_packaged_issue_explains_every_finding_of_its_fault(model, engine, issue):
    summary = session_of(model, engines=[engine], profile="sweep", diagnose=0).summary
    assert [finding.first.known.get("id") for finding in summary.findings] == issue.split()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "texts", "issue"),
    [
        ("google-bert/bert-base-uncased", "text", "llamacpp-wordpiece-marks"),
        ("google-t5/t5-small", "special", "llamacpp-t5-extra-ids"),
        ("SentencePiece", "text", "llamacpp-sentencepiece-space"),
    ],
)
def test_the_faults_of_llamacpps_tokenizers_are_explained(model, texts, issue, tmp_path):
    folder = tmp_path / "original"
    original = converted.from_hub(model, folder) if "/" in model else converted.sentencepiece_model(folder)
    file = converted.by_llama_cpp(original, tmp_path / "vocabulary.gguf", "--vocab-only")
    result = result_of(file, f"ids_match[{texts}]", reference=str(original), diagnose=600)
    assert result.known.get("id") == issue
