"""A language model that needs no training: it counts the words of the packaged prose, and copies from its context.

The checks of plain sense need a model that knows English, and no tiny model does.
"""

import re
import zlib
from collections import Counter, defaultdict

import torch

from inferdiff.inputs import prose
from toy_server import faults
from toy_server.decoding import Step, sample

_VOCABULARY = 2048
_REPLY = "\u00b6"
"""What starts the assistant's reply."""
_KEPT = 300
"""The tokens that the model sees whose context is cut."""


class Tokenizer:
    """Each word is a token. Words that the prose lacks share the spare ids."""

    def __init__(self):
        known = " ".join(["", *prose.passages(), *prose.UNRELATED_WORDS]) + f"\n{_REPLY}"
        self._words = sorted(set(self._split(known)))
        self._ids = {word: token for token, word in enumerate(self._words)}

    def encode(self, text, add_special_tokens=True):
        spare = range(len(self._words), _VOCABULARY)
        return [self._ids.get(word, spare[zlib.crc32(word.encode()) % len(spare)]) for word in self._split(text)]

    def decode(self, tokens, skip_special_tokens=True):
        return "".join(self._words[token] if token < len(self._words) else f" {token}" for token in tokens)

    def apply_chat_template(self, messages, **_):
        return "".join(message["content"] for message in messages) + _REPLY

    def _split(self, text):
        return re.findall(r" ?\w+|\W", text)


class Reader:
    """It has the methods of ``decoding.Engine``, and no cache."""

    context = 1024
    end_tokens = ()

    def __init__(self):
        self.tokenizer = Tokenizer()
        self._following = defaultdict(Counter)
        for passage in prose.passages():
            tokens = self.tokenizer.encode(passage)
            for position, token in enumerate(tokens):
                for length in range(min(position, 2) + 1):
                    self._following[tuple(tokens[position - length : position])][token] += 1

    def take_cache(self, request, prompt):
        return self

    def get_seq_length(self):
        return 0

    def steps(self, request, prompt, cache):
        generator = torch.Generator().manual_seed(request.get("seed", 0))
        tokens = list(prompt)
        while True:
            logits = self._logits(request, tokens, len(prompt))
            tokens.append(sample(request, logits, tokens[len(prompt) :], generator))
            yield Step(tokens[-1], logits.log_softmax(-1))

    def _logits(self, request, tokens, prompt_length):
        model = request["model"]
        if model == faults.FORGETS_ITS_START:
            tokens = tokens[-_KEPT:]
        weights = torch.linspace(2e-4, 1e-4, _VOCABULARY)
        for length in range(3):
            counts = self._following.get(tuple(tokens[len(tokens) - length :]), Counter())
            weights[list(counts)] += 10**length * torch.tensor(list(counts.values())) / max(counts.total(), 1)
        copied = _after_the_last_pair(tokens)
        has_faded = model == faults.READER_WHOSE_RECALL_FADES and len(tokens) > 100 + 70 * ((copied or 0) % 13)
        if copied is not None and not has_faded:
            weights[copied] += 1000
        if model == faults.STUTTERS and len(tokens) > prompt_length + 4:
            weights[tokens[-1]] += 1e5
        if model == faults.READER_FOND_OF_LINE_BREAKS:
            weights[self.tokenizer.encode("\n")] = 1.01 * weights.max()
        is_raw = self.tokenizer.encode(_REPLY)[0] not in tokens
        is_scrambled = (
            model == faults.WEIGHTS_ARE_SPOILED
            or (model == faults.READER_ONLY_OF_CHATS and is_raw)
            or (model == faults.STREAMS_ARE_SCRAMBLED and request.get("stream"))
        )
        return weights.log().roll(700 if is_scrambled else 0)


def _after_the_last_pair(tokens):
    """The token that followed the last two when they first came, if they came before."""
    for position in range(2, len(tokens)):
        if tokens[position - 2 : position] == tokens[-2:]:
            return tokens[position]
    return None
