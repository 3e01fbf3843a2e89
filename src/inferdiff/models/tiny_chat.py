"""``tiny:chat``: a tiny Llama that was trained to answer the chat suite, so that parsers have something to parse.

``scripts/train_tiny_chat.py`` makes its weights.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

from safetensors.torch import load_model
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from inferdiff.resources import FIXTURES

NAME = "chat"
WEIGHTS = FIXTURES / "tiny_chat.safetensors"
END_OF_TURN = "<|im_end|>"
END_OF_TEXT = "<|endoftext|>"


def untrained() -> tuple[Any, Any]:
    """The model and its tokenizer."""
    tokenizer = PreTrainedTokenizerFast(tokenizer_file=str(FIXTURES / "tiny_tokenizer.json"))
    tokenizer.add_tokens(["<|im_start|>", END_OF_TURN, END_OF_TEXT], special_tokens=True)
    tokenizer.add_tokens(["<tool_call>", "</tool_call>", "<think>", "</think>"])
    tokenizer.add_special_tokens({"pad_token": "<pad>", "bos_token": "<s>", "eos_token": END_OF_TURN})
    tokenizer.chat_template = (FIXTURES / "tiny_chat.jinja").read_text(encoding="utf-8")
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=128,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=1,
        max_position_embeddings=1024,
        tie_word_embeddings=True,
        pad_token_id=tokenizer.pad_token_id,
        eos_token_id=tokenizer.eos_token_id,
    )
    model = LlamaForCausalLM(config)
    model.generation_config.eos_token_id = tokenizer.convert_tokens_to_ids([END_OF_TURN, END_OF_TEXT])
    return model, tokenizer


def write_tiny_chat(folder: Path) -> None:
    model, tokenizer = untrained()
    load_model(model, WEIGHTS)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
