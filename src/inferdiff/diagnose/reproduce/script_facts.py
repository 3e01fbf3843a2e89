"""The facts about files that a finding's script needs: which to load, and what the original says."""

from __future__ import annotations

import json
from typing import Any

import transformers
from packaging.version import Version

from inferdiff.checks.sources import Candidate
from inferdiff.checks.subject import Subject
from inferdiff.core.results import Result
from inferdiff.diagnose.reproduce import tiny
from inferdiff.diagnose.reproduce.facts import Context, NeedsInferdiff
from inferdiff.engines.transformers.tokenizer import AutoTokenizerSide
from inferdiff.models import facts
from inferdiff.models.ctranslate2 import Ct2Folder
from inferdiff.models.files import ModelFiles
from inferdiff.models.ggml import GgmlFile
from inferdiff.models.gguf.file import GgufFile
from inferdiff.models.packed import quantization_of
from inferdiff.models.schemes import split_name
from inferdiff.models.standard import Standard, frame_of
from inferdiff.models.text import CheckpointText
from inferdiff.models.unpacking import PackedCheckpoint

_CT2_FIELDS = {
    facts.ROPE_BASE: "/rotary_base",
    facts.WINDOW: "/sliding_window",
    facts.HEADS: "decoder/num_heads",
    facts.EPSILON: "layer_norm_epsilon",
}
_DEFAULT_ROPE_BASE = 1e4
_TASKS = {"decoded_text_matches": "decode", "streamed_text_matches": "stream", "bos_and_eos_match": "frame"}
_A_QUESTION = [{"role": "user", "content": "Which ferry leaves first?"}]


def model_facts(result: Result, subject: Subject) -> Context:
    file, original = subject.candidate, subject.sources.original
    found: Context = {"file": _name(file), "original": original and _name(original)}
    if result.suite == "tokenization":
        return found
    if original and original.name.startswith("tiny:") and result.engine in ("transformers", "ctranslate2"):
        found["tiny"] = recipe = tiny.recipe(original.folder, int(original.name.partition("@")[2] or 0))
        found["original"] = f"tiny:{recipe['type']}"
        found["file"] = found["original"] if file is original else found["file"]
    if checkpoint := file if isinstance(file, ModelFiles) else original:
        found |= _checkpoint(checkpoint)
    if result.engine == "transformers":
        found["release"] = Version(subject.release or transformers.__version__).release[:2]
        if found["file"].startswith("tiny:") and file is not original:
            raise NeedsInferdiff("it compares a tiny model with another")
    if isinstance(file, Ct2Folder):
        found |= _ctranslate2(subject, file)
    elif isinstance(file, PackedCheckpoint):
        found["packed"] = _packed(file, result)
    if result.suite == "constrained":
        found |= _constraint_tokenizer(subject)
    return found


def _name(files: Candidate) -> str:
    if not isinstance(files, ModelFiles):
        return str(files.path.absolute())
    return files.name if files.on_hub or files.name.startswith("tiny:") else str(files.folder.absolute())


def _checkpoint(files: ModelFiles) -> Context:
    config = transformers.AutoConfig.from_pretrained(files.folder, trust_remote_code=False)
    try:
        own = transformers.GenerationConfig.from_pretrained(files.folder)
    except OSError:
        own = transformers.GenerationConfig.from_model_config(config)
    text = config if config.is_encoder_decoder else config.get_text_config(decoder=True)
    pad, size = own.pad_token_id, getattr(text, "vocab_size", None) or config.get_text_config(decoder=True).vocab_size
    return {
        "encoder_decoder": bool(config.is_encoder_decoder),
        "vocabulary": size,
        "pad": pad if isinstance(pad, int) and 0 <= pad < size else 0,
        "start": next(token for token in (own.decoder_start_token_id, own.bos_token_id, 0) if token is not None),
        "experts": "expert" in config.to_json_string(use_diff=False),
    }


def _ctranslate2(subject: Subject, folder: Ct2Folder) -> Context:
    stems = [("shared_vocabulary",) * 2, ("source_vocabulary", "target_vocabulary"), ("vocabulary",) * 2]
    names = ([f"{stem}.json" for stem in pair] for pair in stems)
    made = subject.candidate is not subject.sources.given and subject.options.python is None
    found = {
        "encoder_decoder": folder.encoder_decoder,
        "vocabularies": next((pair for pair in names if (folder.path / pair[0]).is_file()), None),
        "bos": folder.token_id("bos"),
        "converts": made,
        "quantization": "int8" if made and split_name(subject.target.model)[1] else None,
        "chosen_only": Version(subject.release or "4.4") < Version("4.4"),
    }
    return found if subject.sources.original else found | {"start": 0}


def _packed(files: PackedCheckpoint, result: Result) -> Context:
    assert files.packed
    stored, on_cpu = quantization_of(files.folder) or {}, result.device == "cpu"
    stem = next(iter(files.packed.files.values())).stem.partition("-0000")[0]
    options: dict[str, Any] = {"device": "cuda:0" if result.device == "cuda" else result.device, "model_basename": stem}
    if on_cpu or result.dtype == "float32":
        options |= {"disable_exllama": True, "disable_exllamav2": True, "use_cuda_fp16": False}
    return {
        "backend": "auto" if not on_cpu else "torch_awq" if files.packed.method == "awq" else "torch",
        "settings": {name: stored[name] for name in ("bits", "group_size", "desc_act", "sym") if name in stored},
        "options": options,
    }


def _constraint_tokenizer(subject: Subject) -> Context:
    text = subject.text
    assert isinstance(text, CheckpointText)
    file = text.folder / "tokenizer_config.json"
    named = json.loads(file.read_bytes()).get("tokenizer_class") if file.exists() else None
    found: Context = {"generic_tokenizer": named in ("TokenizersBackend", "PreTrainedTokenizerFast")}
    if subject.target.model.startswith("tiny:"):
        ordinary = [token for token in range(len(text.tokenizer)) if token not in text.control_ids]
        found["characters"] = "".join(text.tokenizer.convert_ids_to_tokens(ordinary))
    return found


def metadata_facts(result: Result, subject: Subject) -> Context:
    """For each wrong field, the values that would be right. Nothing, unless each is a field that a script can read."""
    file, sources = subject.candidate, subject.sources
    right, stated = sources.facts(sources.require_original()), sources.facts(file)
    expected = {}
    for name in (row["name"] for row in result.details.get("metadata") or _rows(subject) if not row["same"]):
        if isinstance(file, GgufFile) and name in stated:
            field = stated[name].field if stated[name].field in file.metadata or name == facts.ROPE_BASE else None
        else:
            field = _CT2_FIELDS.get(name)
        if field is None:
            return {}
        unset = name == facts.ROPE_BASE and right[name].value == _DEFAULT_ROPE_BASE
        no_window = name == facts.WINDOW and None in (right[name].value, *right[name].also)
        expected[field] = [right[name].value, *right[name].also, *[None] * unset, *[0] * no_window]
    return {"expected": expected}


def _rows(subject: Subject) -> list[dict[str, Any]]:
    return [{"name": name, "same": False} for name in subject.differences]


def tokenizer_facts(result: Result, subject: Subject) -> Context:
    """Each case is what the engine is given, and what the original's tokenizer makes of it."""
    sources, given = subject.sources, result.input or {}
    standard = subject.part("standard", lambda: Standard(sources.require_original(), sources.text))
    task, texts, spaces = _TASKS.get(result.check, "encode"), given.get("texts", []), None
    ids = [each.tolist() for each in standard.encode(texts)]
    cases: list[Any] = list(zip(texts, ids, strict=True))
    if result.check == "chat_template_matches":
        assert isinstance(sources.text, CheckpointText)
        messages = given.get("messages", _A_QUESTION)
        prompt = sources.text.tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        task, cases = "chat", [(messages, prompt)]
    elif task == "frame":
        frame = frame_of(standard)
        config = sources.require_original().folder / "tokenizer_config.json"
        overridden = config.is_file() and {"add_bos_token", "add_eos_token"} & json.loads(config.read_bytes()).keys()
        if overridden and frame_of(AutoTokenizerSide(config.parent)) != frame:
            raise NeedsInferdiff("the original's files disagree on what goes around a prompt")
        cases = [("a", frame)]
    elif task != "encode":
        cases = list(zip(ids, standard.decode(ids), strict=True))
        spaces = "dropped" if not standard.keeps_spaces else "added" if standard.adds_a_space else None
    if not cases:
        raise NeedsInferdiff("it came from no text")
    file = subject.candidate
    model_type = file.model_type if isinstance(file, GgmlFile) else None
    return {"task": task, "texts": texts, "cases": cases, "spaces": spaces, "model_type": model_type}
