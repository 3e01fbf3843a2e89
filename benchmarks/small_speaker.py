"""Trains a Llama of two million parameters on the English in Python's standard library.

A check of a launch command starts the server many times, and on one core SmolLM2-135M takes minutes for that. This
model takes seconds. Unlike a random one, it scores natural text above noise, so a fault makes it measurably worse.
"""

from __future__ import annotations

import math
import re
import sysconfig
from pathlib import Path
from pydoc_data.topics import topics

import tokenizers
import torch
import transformers

_VOCABULARY = 1024
_CONTEXT = 8192
_STEPS = 600
_TOKENS_PER_STEP = 1024
_LEARNING_RATE = 2e-3
_START, _END = "<|im_start|>", "<|im_end|>"
_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def write(folder: Path) -> None:
    """Writes the checkpoint. Its width is a multiple of 256, so K-quants need no fallback."""
    paragraphs = _english()
    tokenizer = _tokenizer_for(paragraphs)
    encoded = tokenizer([paragraph + "\n" for paragraph in paragraphs]).input_ids
    config = transformers.LlamaConfig.from_dict(
        {
            "vocab_size": _VOCABULARY,
            "hidden_size": 256,
            "intermediate_size": 512,
            "num_hidden_layers": 3,
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
            "max_position_embeddings": _CONTEXT,
            "rope_theta": 100_000.0,
            "rms_norm_eps": 1e-5,
            "tie_word_embeddings": True,
            "bos_token_id": tokenizer.bos_token_id,
            "eos_token_id": tokenizer.eos_token_id,
        }
    )
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(config)
    _train(model, torch.tensor([token for ids in encoded for token in ids]))
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def _english() -> list[str]:
    """The paragraphs of the language reference and of docstrings that are mostly words."""
    library = Path(sysconfig.get_path("stdlib"))
    sources = sorted([*library.glob("*.py"), *library.glob("*/*.py")])
    texts = list(topics.values())
    for source in sources:
        if source.parent.name not in ("test", "site-packages", "encodings"):
            texts += re.findall(r'"""(.*?)"""', source.read_text(errors="replace"), re.DOTALL)
    paragraphs = (" ".join(part.split()) for text in texts for part in re.split(r"\n\s*\n", text))
    return list(dict.fromkeys(filter(_is_prose, paragraphs)))


def _is_prose(paragraph: str) -> bool:
    others = re.findall(r"[^A-Za-z ,.]", paragraph)
    return paragraph.isascii() and len(paragraph) > 60 and len(others) < 0.05 * len(paragraph)


def _tokenizer_for(paragraphs: list[str]) -> transformers.PreTrainedTokenizerFast:
    pieces = tokenizers.ByteLevelBPETokenizer()
    pieces.train_from_iterator(paragraphs, vocab_size=_VOCABULARY, special_tokens=[_START, _END], show_progress=False)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(pieces.to_str()),
        bos_token=_START,
        eos_token=_END,
        chat_template=_TEMPLATE,
    )


def _train(model: transformers.LlamaForCausalLM, tokens: torch.Tensor) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.97), fused=True)
    for step in range(_STEPS):
        warmed = min(1, (step + 1) / 30)
        optimizer.param_groups[0]["lr"] = _LEARNING_RATE * warmed * math.sqrt(1 - step / _STEPS)
        rows = _draw_rows(tokens, _row_length(step))
        model(rows, labels=rows, use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()


def _row_length(step: int) -> int:
    """Short rows teach more in the same time. A few long ones keep the model from falling apart in a long context."""
    is_late = step > 0.7 * _STEPS
    if is_late and step % 20 == 0:
        return 4096
    return 1024 if is_late and step % 4 == 0 else 64


def _draw_rows(tokens: torch.Tensor, length: int) -> torch.Tensor:
    starts = torch.randint(len(tokens) - length, (max(1, _TOKENS_PER_STEP // length), 1))
    return tokens[starts + torch.arange(length)]
