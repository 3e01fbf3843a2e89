"""``inferdiff compare`` on files that are damaged, foreign or unrelated: a clear error or a verdict."""

import shutil

import pytest
import torch
import transformers

import converted
from helpers import result_of, results_of, verdicts
from inferdiff.core.errors import UsageError
from inferdiff.inputs.parallel_text import read_parallel
from inferdiff.inputs.texts import list_texts, passages
from inferdiff.models.tiny import write_tiny
from records import refusal

PROMPTS = "prompts_match_the_reference"


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("made")
    write_tiny("llama", 0, folder / "original")
    converted.gguf_of(folder / "original", folder / "model.gguf")
    converted.ctranslate2_of(folder / "original", folder / "ct2")
    return folder


@pytest.fixture(autouse=True)
def _among_copies(made, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(made, tmp_path / "here"))


@pytest.mark.parametrize("kept", [0.00001, 0.001, 0.004, 0.5, 0.9999])
@pytest.mark.parametrize(("model", "file"), [("model.gguf", "model.gguf"), ("ct2", "ct2/model.bin")])
def test_a_truncated_file(model, file, kept, capsys):
    with open(file, "r+b") as handle:  # noqa: PTH123
        handle.truncate(int(kept * handle.seek(0, 2)))
    assert "cut off" in refusal(capsys, "compare", "original", model)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"<html>Sign in</html>", "neither a GGUF nor a GGML file"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"tjgg" + bytes(40), "from before GGUF"),
        (b"lmgg" + bytes(8), "cut off"),
        (b"lmgg" + bytes(80), "not of GPT-2, GPT-J or CodeGen"),
        (b"GGUF" + b"\xff" * 80, "damaged"),
        (b"GGUF\3" + bytes(40), "names no architecture"),
    ],
)
def test_a_foreign_file(content, message, tmp_path, capsys):
    (tmp_path / "x.gguf").write_bytes(content)
    assert message in refusal(capsys, "compare", "original", tmp_path / "x.gguf")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["compare", "model.gguf", "original"], "Name the original first"),
        (["compare", "original", "missing.gguf"], "There is no folder or file 'missing.gguf'"),
        (["compare", "original", "ct2/model.bin"], "Name its folder: ct2"),
        (["compare", "original", "model.gguf", "--dtype", "float16"], "runs as it is stored"),
        (["compare", "original", "ct2", "--suite", "tokenization"], "No check of the suite tokenization applies"),
        (["compare", "original", "ct2", "--suite", "translation"], "needs --parallel"),
        (["compare", "original", "ct2", "--text", "missing.txt"], "Cannot read the text missing.txt"),
        (["check", "model.gguf", "--engine", "ctranslate2"], "is a model for --engine llamacpp, not for ctranslate2"),
    ],
)
def test_bad_arguments(arguments, message, capsys):
    assert message in refusal(capsys, *arguments)


def test_a_folder_without_its_vocabulary(tmp_path, capsys):
    (tmp_path / "here/ct2/vocabulary.json").unlink()
    assert "vocabulary.json is missing" in refusal(capsys, "check", "ct2")


@pytest.mark.slow
def test_a_file_that_llama_cpp_refuses(llama_python, tmp_path, capsys):
    converted.gguf_of(tmp_path / "here/original", tmp_path / "odd.gguf", metadata={"llama.feed_forward_length": 96})
    assert "wrong shape" in refusal(capsys, "compare", "original", tmp_path / "odd.gguf")


@pytest.mark.parametrize("candidate", ["model.gguf", "ct2", "original"])
def test_models_of_different_sizes(candidate, tiny_folder, capsys):
    other = tiny_folder(num_hidden_layers=2)
    assert "are different models: layers 2 against 4" in refusal(capsys, "compare", other, candidate)


@pytest.mark.parametrize("candidate", ["ct2", "original"])
@pytest.mark.parametrize("other", ["tiny:llama@1", "tiny:gpt2", "tiny:t5"])
def test_other_models_of_the_same_size_are_never_green(candidate, other, capsys):
    if other == "tiny:t5":
        assert "are different models" in refusal(capsys, "compare", other, candidate)
    else:
        assert result_of(candidate, PROMPTS, reference=other).verdict == "diverged"


def test_a_checkpoint_saved_in_16_bits_is_the_same_model():
    transformers.AutoModelForCausalLM.from_pretrained("original", dtype=torch.bfloat16).save_pretrained("half")
    assert set(verdicts(results_of("half", "metadata", PROMPTS, reference="original")).values()) == {"pass"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_parallel_text_as_people_save_it(encoding, ending, tmp_path):
    source, target = tmp_path / "eng_Latn.dev", tmp_path / "deu_Latn.dev"
    source.write_bytes(ending.join(["one\u2028two", "", "three", "", ""]).encode(encoding))
    target.write_bytes(ending.join(["eins zwei", "", "drei"]).encode(encoding))
    assert [(a.content, b) for a, b in read_parallel(source, target)] == [
        ("one\u2028two", "eins zwei"),
        ("three", "drei"),
    ]


@pytest.mark.parametrize(("target", "message"), [("a\nb\n", "has 3 lines and"), ("a\n\nc\n", "line 2 is blank")])
def test_parallel_text_that_is_out_of_step(target, message, tmp_path):
    (tmp_path / "source").write_text("a\nb\nc\n")
    (tmp_path / "target").write_text(target)
    with pytest.raises(UsageError, match=message):
        read_parallel(tmp_path / "source", tmp_path / "target")


@pytest.mark.parametrize("text", ["line\r\n" * 5000, "word " * 5000, "x" * 20_000, "\n" * 6000])
def test_passages_lose_nothing(text, tmp_path):
    (tmp_path / "text").write_bytes(text.encode())
    [file] = list_texts([tmp_path / "text"])
    assert "".join(part for _, part in passages(file)) == text
