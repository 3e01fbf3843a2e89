"""The toy server's engine: one token at a time, from a KV cache that the next request may reuse."""

import threading
from collections import Counter
from dataclasses import dataclass

import torch
import transformers

from toy_server import faults


@dataclass(frozen=True)
class Step:
    token: int
    logprobs: torch.Tensor
    """Of the whole vocabulary, before any setting of the sampler."""


class Engine:
    def __init__(self, folder):
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        self.model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        self.context = self.model.config.max_position_embeddings
        self.end_tokens = self.model.generation_config.eos_token_id
        self._one_pass_at_a_time = threading.Lock()
        self._last_request = {}
        """The tokens and the KV cache of the request that ended last, under its model and its ``cache_salt``."""

    def take_cache(self, request, prompt):
        """A KV cache with the start that this prompt shares with the last request, which may be empty."""
        tokens, cache = self._last_request.pop(_cache_key(request), ([], None))
        shared = 0
        while shared < min(len(tokens), len(prompt)) and tokens[shared] == prompt[shared]:
            shared += 1
        if shared and request["model"] == faults.CACHE_KEEPS_A_TOKEN_TOO_MANY:
            shared += 1
        kept = min(shared, len(tokens), len(prompt) - 1)
        if not kept:
            return transformers.DynamicCache()
        if kept < len(tokens):
            cache.crop(kept - len(tokens))
        return cache

    def steps(self, request, prompt, cache):
        """Yields a ``Step`` for each new token, until the caller closes it."""
        generator = torch.Generator().manual_seed(request.get("seed", 0))
        tokens = list(prompt)
        try:
            while True:
                logits = self._next_logits(tokens[cache.get_seq_length() :], cache)
                tokens.append(sample(request, logits, tokens[len(prompt) :], generator))
                yield Step(tokens[-1], logits.log_softmax(-1))
        finally:
            self._last_request = {_cache_key(request): (tokens[:-1], cache)}

    def _next_logits(self, tokens, cache):
        with self._one_pass_at_a_time, torch.no_grad():
            return self.model(torch.tensor([tokens]), cache=cache, logits_to_keep=1).logits[0, -1]


def _cache_key(request):
    return request["model"], request.get("cache_salt")


def sample(request, logits, output, generator):
    scores = logits.clone()
    for token, bias in request.get("logit_bias", {}).items():
        scores[int(token)] += bias
    for token, count in Counter(output).items():
        scores[token] -= request.get("presence_penalty", 0) + count * request.get("frequency_penalty", 0)
    temperature = request.get("temperature", 1)
    if not temperature:
        return int(scores.argmax())
    scores = transformers.TopPLogitsWarper(request.get("top_p", 1))(None, scores[None] / temperature)
    return int(torch.multinomial(scores.softmax(-1), 1, generator=generator))
