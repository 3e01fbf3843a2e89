"""What a candidate's files are held against: the original's tokenizer and settings, its own config, and an adapter."""

import shutil

import peft
import pytest
import torch
import transformers

import converted
from helpers import result_of, results_of, session_of, verdicts
from inferdiff.checks.evidence import Evidence
from inferdiff.checks.tokenization.batches import Texts
from inferdiff.checks.tokenization.samples import Sample
from inferdiff.core.compared import Against, Aspect
from inferdiff.core.time_limit import TimeLimit
from inferdiff.engines.quantized import compressed
from inferdiff.engines.registry import BUILT_IN
from inferdiff.models.files import resolve
from inferdiff.models.tiny_chat import write_tiny_chat
from inferdiff.report.coverage import coverage
from inferdiff.runner.loop import CaseLoop
from spoiling import edit_json, edit_tensors, replace_text, set_fields

MERGE, TENSORS, TIED = "merge_holds_the_adapter", "tensors_match_the_original", "tied_weights_are_equal"
IDS, TEMPLATE = "ids_match[vocabulary]", "chat_template_matches"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    write_tiny_chat(folder := tmp_path_factory.mktemp("candidates") / "chat")
    return folder


def compared(original, candidate, *checks, **options):
    return results_of(candidate, *checks, reference=str(original), diagnose=0, **options)


def swap_two_ids(folder):
    def swap(stored):
        vocabulary = stored["model"]["vocab"]
        vocabulary["a"], vocabulary["e"] = vocabulary["e"], vocabulary["a"]

    edit_json(folder / "tokenizer.json", swap)


def test_another_tokenizer_is_one_finding_about_the_candidates_files(original, tmp_path):
    swap_two_ids(candidate := shutil.copytree(original, tmp_path / "other"))
    results = compared(original, candidate, IDS, "decoded_text")
    assert {each.diagnosis["tensor"] for each in results.values()} == {"the candidate's tokenizer files"}
    assert "Copy the original's files" in results[IDS].hint


def test_a_fault_that_transformers_has_with_the_original_is_not_the_candidates(original, tmp_path):
    base = shutil.copytree(original, tmp_path / "base")
    set_fields(base / "tokenizer_config.json", split_special_tokens=True)
    results = compared(base, shutil.copytree(base, tmp_path / "copy"), "[special]", "matches_its_file")
    assert verdicts(results) == {"ids_match[special]": "pass", "auto_tokenizer_matches_its_file": "diverged"}


def test_a_model_that_never_stops_is_told_its_end_tokens(original, tmp_path):
    candidate = shutil.copytree(original, tmp_path / "endless")
    set_fields(candidate / "config.json", eos_token_id=[513, 514])
    (candidate / "generation_config.json").write_text("{}")
    assert transformers.AutoModelForCausalLM.from_pretrained(candidate).generation_config.eos_token_id is None
    [result] = compared(original, candidate, "metadata").values()
    assert "runs past 513 ('<|im_end|>')" in result.reason


def test_the_tokenizer_in_a_ctranslate2_folder(original, tmp_path):
    candidate = converted.ctranslate2_of(original, tmp_path / "ct2")
    shutil.copy(original / "tokenizer.json", candidate)
    assert verdicts(compared(original, candidate, IDS)) == {IDS: "pass"}
    swap_two_ids(candidate)
    assert verdicts(compared(original, candidate, IDS)) == {IDS: "diverged"}


@pytest.mark.slow
def test_the_tokenizer_and_template_of_an_onnx_folder(original, tmp_path):
    built = BUILT_IN["onnxruntime-genai"].convert(resolve(str(original), tmp_path), "float32")
    candidate = shutil.copytree(built.path, tmp_path / "onnx")
    healthy = compared(original, candidate, IDS, TEMPLATE, "bos_and", dtype=None)
    assert healthy.pop(IDS).known["id"] == "onnx-nul-and-next-line"
    assert set(verdicts(healthy).values()) == {"pass"}

    swap_two_ids(candidate)
    replace_text(candidate / "chat_template.jinja", "harbour", "harbor")
    spoiled = compared(original, candidate, IDS, TEMPLATE, dtype=None)
    assert [(each.verdict, each.known) for each in spoiled.values()] == [("diverged", {})] * 2


def test_one_wrong_row_of_a_large_vocabulary_in_a_quantized_checkpoint(tiny_folder, tmp_path):
    base = tiny_folder(vocab_size=40_000, num_hidden_layers=1)
    (candidate := tmp_path / "fp8").mkdir()
    compressed.write(resolve(str(base), tmp_path), "fp8", candidate)
    edit_tensors(candidate, lambda tensors: tensors["lm_head.weight"][30_000].mul_(0.5))
    [result] = compared(base, candidate, "weights_lose", dtype=None).values()
    assert result.diagnosis["tensor"] == "lm_head.weight"


def merge(original, folder, dtype=torch.float32):
    """Returns the adapter and its merge, both by peft. It has also trained the embedding and the output layer."""
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(original, dtype=dtype)
    config = peft.LoraConfig(target_modules=["q_proj", "v_proj"], modules_to_save=["embed_tokens", "lm_head"])
    tuned = peft.get_peft_model(model, config)
    for parameter in tuned.parameters():
        if parameter.requires_grad:
            parameter.data += 0.02 * torch.randn_like(parameter)
    tuned.save_pretrained(folder / "adapter")
    merged = tuned.merge_and_unload()
    merged.config.tie_word_embeddings = False
    merged.save_pretrained(shutil.copytree(original, folder / "merged"))
    return folder / "adapter", folder / "merged"


def test_a_tie_that_the_weights_contradict(original, tmp_path):
    _, merged = merge(original, tmp_path)
    assert result_of(original, TIED).verdict == "pass"
    set_fields(merged / "config.json", tie_word_embeddings=True)
    result = result_of(merged, TIED)
    assert result.verdict == "diverged"
    assert 'Set "tie_word_embeddings": false' in result.hint


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_merge_is_checked_against_its_adapter(dtype, original, tmp_path):
    base = shutil.copytree(original, tmp_path / "base")
    transformers.AutoModelForCausalLM.from_pretrained(original, dtype=dtype).save_pretrained(base)
    adapter, merged = merge(base, tmp_path, dtype)

    def judged(candidate):
        return verdicts(compared(base, candidate, MERGE, TENSORS, lora=adapter))

    assert judged(merged) == {MERGE: "pass", TENSORS: "pass"}
    assert judged(shutil.copytree(base, tmp_path / "unmerged")) == {MERGE: "diverged", TENSORS: "diverged"}
    set_fields(adapter / "adapter_config.json", use_rslora=True)
    assert judged(merged) == {MERGE: "diverged", TENSORS: "diverged"}


def test_the_report_says_that_a_vision_tower_was_skipped(tmp_path):
    text = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "head_dim": 8}
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.Gemma3Config(text_config=text, vision_config=vision)
    transformers.Gemma3ForConditionalGeneration(config).save_pretrained(tmp_path)
    results = session_of(tmp_path, "prompts_match", diagnose=0).summary.results
    assert dict(coverage(results, [{}]))["Skipped"] == f"the vision tower of {tmp_path}, since only text ran"


def test_a_survey_of_texts_stops_when_time_is_up_and_judges_what_it_has():
    evidence, judged = Evidence(time_limit=TimeLimit(deadline=0)), []
    samples = (Sample("a test", "word") for _ in range(50_000))

    def compare(texts, _):
        evidence.record(Aspect.IDS, Against.ORIGINAL, len(texts))

    CaseLoop(evidence, Texts(samples, compare, judged.append, evidence)).search()
    assert (evidence.count(Aspect.IDS), len(judged)) == (4000, 1)
    assert "--minutes left no time for the rest of the texts." in evidence.notes
