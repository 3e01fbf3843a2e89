"""Real vocabularies in the real llama.cpp and in a real legacy runtime, right and with faults."""

import json
import shutil

import gguf
import pytest
import transformers

import converted
from helpers import result_of, results_of, verdicts
from inferdiff import replay
from inferdiff.checks.tokenization.samples import drawn
from inferdiff.cli import main
from inferdiff.core.minimise import thinned_in_batches
from inferdiff.judge.strings import character_class
from records import stored

CODE, AUTO = "ids_match[code]", "auto_tokenizer_matches_its_file"
pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("llama_python")]


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory):
    return converted.from_hub("openai-community/gpt2", tmp_path_factory.mktemp("hub") / "gpt2")


@pytest.fixture(scope="module")
def smol(tmp_path_factory):
    return converted.from_hub("HuggingFaceTB/SmolLM2-135M-Instruct", tmp_path_factory.mktemp("hub") / "smol")


@pytest.fixture(scope="module")
def codegen(gpt2, tmp_path_factory):
    return converted.with_whitespace_tokens(shutil.copytree(gpt2, tmp_path_factory.mktemp("made") / "codegen"))


def compare(original, file, *checks, **options):
    return results_of(file, *checks, reference=str(original), dtype=None, **{"diagnose": 120} | options)


def cost(result):
    return result.details["tokenization"]


def test_a_correct_gguf_passes_everything(gpt2, codegen, tmp_path):
    theirs = converted.by_llama_cpp(gpt2, tmp_path / "theirs.gguf", "--vocab-only")
    for original, file in ((gpt2, theirs), (codegen, converted.vocabulary_of(codegen, tmp_path / "ours.gguf"))):
        results = compare(original, file)
        assert {check for check, result in results.items() if result.verdict != "pass"} == {"chat_template_matches"}
        assert results["ids_match[vocabulary]"].cases > 49_000


@pytest.mark.parametrize("layout", ["gpt2", "gptj"])
def test_a_legacy_file_diverges_on_python_source(layout, gpt2, tmp_path):
    results = compare(gpt2, converted.ggml_of(gpt2, tmp_path / "old.bin", layout), CODE, "[text]", "bos_and")
    assert list(verdicts(results).values()) == ["diverged", "crashed", "pass"]
    found = cost(results[CODE])
    first = found["causes"][0]
    assert (first["cause"], first["odd"], len(first["text"])) == ("a word is cut into other pieces", "ctransformers", 3)
    assert repr(first["text"]) in results[CODE].reason
    assert found["inflation"] == pytest.approx(found["tokens"] / found["expected_tokens"] - 1, abs=1e-5)
    assert abs(found["inflation"]) < 0.02
    assert len(results["ids_match[text]"].input["texts"][0]) <= 2


def test_without_a_diagnosis_no_text_is_shrunk(gpt2, tmp_path):
    file = converted.ggml_of(gpt2, tmp_path / "old.bin")
    results = compare(gpt2, file, CODE, "[text]", "decoded_text", diagnose=0)
    assert list(verdicts(results).values()) == ["diverged", "crashed", "diverged"]
    assert len(results[CODE].input["texts"][0]) > 3
    assert len(results["ids_match[text]"].input["texts"][0]) > 2


def test_a_legacy_runtime_loses_text_as_it_decodes(gpt2, tmp_path):
    whole, streamed = compare(gpt2, converted.ggml_of(gpt2, tmp_path / "old.bin"), "_text_matches").values()
    assert (whole.verdict, whole.input) == ("diverged", {"texts": ["\0"]})
    assert streamed.verdict == "diverged"
    assert not streamed.input["texts"][0].isascii()


def test_missing_merges_overflow_the_context_and_change_predictions(tmp_path):
    original = "distilbert/distilgpt2"
    file = converted.vocabulary_of(
        converted.from_hub(original, tmp_path / "hub"), tmp_path / "few.gguf", merges=lambda all: all[:300]
    )
    prompts = tmp_path / "prompts.txt"
    prompts.write_text("short\n" + "The lighthouse keeper wrote everything down. " * 100)
    out = ["--check", CODE, "--check", "your_text", "--prompts", str(prompts), "--out", str(tmp_path / "out")]
    assert main(["compare", original, str(file), *out]) == 1
    code, yours = stored(tmp_path / "out")
    assert code["details"]["tokenization"]["overflows"]
    found = yours["details"]["tokenization"]
    [overflow] = found["overflows"]
    assert overflow["where"].endswith("line 2")
    assert overflow["expected_tokens"] <= 1024 < overflow["tokens"]
    assert found["inflation"] > 0.5
    assert code["details"]["tokenization"]["predictions"]["mean_kl"] > 0.01
    assert 'class="token"' in (tmp_path / "out/index.html").read_text()
    assert [replay(code), replay(yours)] == [1, 1]
    converted.vocabulary_of(tmp_path / "hub", file)
    assert [replay(code), replay(yours)] == [0, 0]


def test_missing_whitespace_tokens_overflow_the_context(codegen, tmp_path):
    def unused(kinds):
        return [gguf.TokenType.UNUSED if kind == gguf.TokenType.USER_DEFINED else kind for kind in kinds]

    def padding(pieces):
        return [*pieces[:50257], *(f"[PAD{token}]" for token in range(50257, len(pieces)))]

    file = converted.vocabulary_of(codegen, tmp_path / "bare.gguf", token_type=unused, tokens=padding)
    found = cost(compare(codegen, file, CODE)[CODE])
    assert found["causes"][0]["cause"] == "an added or special token is not read as one"
    assert found["causes"][0]["text"].isspace()
    assert found["overflows"][0]["expected_tokens"] <= 2048 < found["overflows"][0]["tokens"]


def test_a_wrong_pre_tokenizer(gpt2, tmp_path):
    result = compare(gpt2, converted.vocabulary_of(gpt2, tmp_path / "pre.gguf", pre="qwen2"), CODE)[CODE]
    assert "llama.cpp is the odd one out" in result.hint
    assert "digits" in {cause["characters"] for cause in cost(result)["causes"]}


def test_a_wrong_bos_flag(gpt2, tmp_path):
    results = compare(gpt2, converted.vocabulary_of(gpt2, tmp_path / "bos.gguf", add_bos_token=True), CODE, "bos_and")
    assert verdicts(results) == {CODE: "pass", "bos_and_eos_match": "diverged"}
    assert "<|endoftext|> TEXT" in results["bos_and_eos_match"].reason


@pytest.mark.parametrize(
    ("template", "verdict"),
    [(lambda same: same, "pass"), (lambda text: text.replace("assistant", "model"), "diverged"), (None, "diverged")],
)
def test_chat_templates(template, verdict, smol, tmp_path):
    file = converted.vocabulary_of(smol, tmp_path / "chat.gguf", **{"tokenizer.chat_template": template})
    assert verdicts(compare(smol, file, "chat")) == {"chat_template_matches": verdict}


def test_a_changed_vocabulary_entry_decodes_differently(gpt2, tmp_path):
    file = converted.vocabulary_of(
        gpt2, tmp_path / "entry.gguf", tokens=lambda all: [*all[:262], "\u0120teh", *all[263:]]
    )
    for result in compare(gpt2, file, "_text_matches").values():
        assert "The ids [262] give ' teh', not ' the'" in result.reason


@pytest.mark.parametrize("model", ["google-bert/bert-base-uncased", "google-t5/t5-small", "SentencePiece"])
def test_other_kinds_of_vocabulary(model, tmp_path):
    folder = tmp_path / "original"
    original = converted.from_hub(model, folder) if "/" in model else converted.sentencepiece_model(folder)
    file = converted.by_llama_cpp(original, tmp_path / "vocabulary.gguf", "--vocab-only")
    checks = (CODE, "streamed", "bos_and")
    assert set(verdicts(compare(original, file, *checks)).values()) == {"pass"}

    reader = gguf.GGUFReader(file, "r+")
    entries = (
        reader.fields["tokenizer.ggml.tokens"].parts[index] for index in reader.fields["tokenizer.ggml.tokens"].data
    )
    next(entry for entry in entries if entry.tobytes() == "\u2581in".encode())[-2:] = list(b"\x01\x02")
    reader.data.flush()
    assert list(verdicts(compare(original, file, *checks)).values()) == ["diverged", "diverged", "pass"]


@pytest.mark.skipif(transformers.__version__ != "5.27.1", reason="a fault of one release")
def test_live_fault_auto_tokenizer_drops_the_digit_pre_tokenizer(smol, tmp_path):
    alone = result_of(smol, AUTO)
    assert (alone.verdict, "AutoTokenizer is at fault" in alone.hint) == ("diverged", True)

    results = compare(smol, converted.vocabulary_of(smol, tmp_path / "right.gguf"), "ids_match", AUTO)
    assert [check for check, result in results.items() if result.verdict != "pass"] == [AUTO]
    blamed = results[AUTO]
    assert (blamed.engine, blamed.model) == ("transformers", str(smol))
    assert "AutoTokenizer is the odd one out" in blamed.hint
    assert cost(blamed)["causes"][0]["characters"] == "digits"
    assert replay(json.loads(blamed.to_line())) == 1


def test_the_users_files_are_read_whole(gpt2, tmp_path):
    (tmp_path / "texts/.git").mkdir(parents=True)
    (tmp_path / "texts/.git/hidden").write_text("12345")
    (tmp_path / "texts/image.png").write_bytes(b"\x89PNG\0")
    (tmp_path / "texts/long.txt").write_text("plain words\r\n" * 3000 + "12345", encoding="utf-16")
    file = converted.vocabulary_of(gpt2, tmp_path / "digits.gguf", pre="smollm")
    found = cost(compare(gpt2, file, "your_text", texts=[tmp_path / "texts"])["ids_match_on_your_text"])
    assert (found["texts"] > 5, found["differing"]) == (True, 1)
    assert "long.txt, from line 2" in found["causes"][0]["where"]


def test_shrinking_and_naming_a_text():
    def first_failing(texts):
        return next((index for index, text in enumerate(texts) if "e\u0301" in text), None)

    assert thinned_in_batches("un cafe\u0301 noir, 2 sucres", first_failing) == "e\u0301"
    assert [character_class(text) for text in ("e\u0301", " 1", "\n ", "\U0001f6a2")] == [
        "combining marks",
        "digits",
        "whitespace",
        "emoji",
    ]


def test_drawn_texts_reach_what_they_exist_for():
    texts = drawn(200, 0)
    assert {"digits", "whitespace", "non-Latin letters", "control characters"} <= {
        character_class(c) for t in texts for c in t
    }
    assert any("\r\n" in text for text in texts)
    assert texts == drawn(200, 0) != drawn(200, 1)
