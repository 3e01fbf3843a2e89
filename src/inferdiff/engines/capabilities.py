"""Capabilities: what a model in an engine is able to show.

A check names what it needs with ``@needs``, and has no instance for a pairing that lacks it. A plug-in declares the
capabilities of its engine in ``offers``. Pairing it with a model adds those that follow from the model and the options.
"""

from __future__ import annotations

from inferdiff.core.options import Options

FOLDER_TOKENIZER = "folder_tokenizer"

CAPABILITIES = {
    # Running the model
    "weights": "It runs the model's weights. Without this, only the checks that load no model apply.",
    "requests": "It generates from prompts that a check chooses.",
    "records": "It replays recorded scores, and takes no request.",
    "attention": "It can be told which of the plug-in's ``kernels`` to use.",
    "compiled": "It decodes under ``torch.compile``.",
    "one_pass": "It scores every position of a prompt in one pass.",
    "rope_switch": "It can be driven across the length at which RoPE changes its frequencies.",
    "lora": "It loads a LoRA adapter beside the model.",
    "state": "It has sessions, whose calls can come in any order.",
    # Ways to feed it
    "batches": "It takes several prompts of different lengths in one call.",
    "chunked_prefill": "It takes a prompt in chunks.",
    "micro_batches": "It splits a batch of tokens into parts of a size that a check sets.",
    "embeddings": "It takes a prompt as embeddings in place of ids.",
    "packing": "It takes several prompts packed into one row.",
    "continuous": "It has continuous batching.",
    "conversation": "It continues from the cache of the turn before.",
    "prefix_reuse": "It keeps the cache of a prefix that several prompts share.",
    # Ways to choose tokens
    "beam_search": "It has beam search.",
    "one_beam": "It runs its real beam code also at width one.",
    "allowed_tokens": "It can be limited to a set of tokens.",
    "constraints": "It decodes under a regular expression or a JSON schema.",
    "sampling": "It draws tokens at random.",
    "processors": "It shows the scores that its sampler and penalties leave.",
    # Servers
    "serving": "It answers requests that overlap or are streamed.",
    "chat": "It takes a conversation, and applies the chat template itself.",
    "prompt_ranks": "It reports the log-probability and the rank of each token of a prompt.",
    "soak": "The user has asked to keep it under load for a time.",
    "own_scores": "It has no reference, so it is compared with itself and held to plain sense.",
    "baseline": "Another server, or a file of scores, stands in for its reference.",
    "restarts": "inferdiff starts it from the user's command, and a check may start it again with other flags.",
    "plain_run": "Its reference is the same program with its optimisations off.",
    "lossy_flags": "Its command has flags that give up precision on purpose.",
    "context_shift": "Its command lets a reply outgrow the context, by dropping earlier tokens.",
    # Tokenizers
    "tokenizer": "It has a tokenizer to compare with the original's.",
    FOLDER_TOKENIZER: "Its engine takes only ids, so that tokenizer is what transformers reads from its folder.",
    "auto_tokenizer": "``AutoTokenizer`` is compared with the original's tokenizer file.",
    "chat_template": "Its tokenizer applies a chat template.",
    "streamed_text": "Its tokenizer decodes token by token.",
    "hidden_tokens": "Its tokenizer says which tokens it leaves out of the text that it prints.",
    "end_tokens": "Its tokenizer says at which tokens the engine stops.",
    # The model's files
    "converted": "Its files may differ from the original's.",
    "own_weights": "The user has converted its files, and their tensors can be compared with the original's.",
    "own_config": "It has a ``config.json`` that inferdiff did not write.",
    "ties": "It is a checkpoint of the user's, loaded as a torch model whose weights may be tied.",
    "quantized": "Its loss is measured, in the dtypes in which it is quantized.",
    "merged": "Its weights are meant to have the user's LoRA adapter merged in.",
    "golden": "Its outputs can be recorded as goldens, and compared with them.",
    # The run's inputs
    "own_texts": "The user has given prompts or texts.",
    "parallel_text": "The user has given texts with their translations.",
}


def capabilities(names: str) -> frozenset[str]:
    """The capabilities in a list that is separated by spaces. A misspelt one would silently leave out its checks."""
    named = frozenset(names.split())
    if unknown := named - CAPABILITIES.keys():
        raise ValueError(f"{min(unknown)!r} is no capability. Correct it, or add it to {__name__}.")
    return named


def lora_if_asked(options: Options) -> frozenset[str]:
    """What an engine that can load an adapter adds to its offers: the user must give one, or name the suite."""
    is_asked = options.lora or options.names("lora")
    return capabilities("lora") if is_asked else frozenset()


def soak_if_asked(options: Options) -> frozenset[str]:
    """What a server adds to its offers. A soak takes all of a run's time, so the user must name the suite."""
    return capabilities("soak") if options.names("soak") else frozenset()
