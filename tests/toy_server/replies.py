"""From a request to its reply, in the shape of OpenAI's API with the fields that vLLM adds for token ids."""

import contextlib
import json
import re
from dataclasses import dataclass

from toy_server import faults

HALF_A_CHARACTER = "\ufffd"


class BadRequest(Exception):
    pass


@dataclass(frozen=True)
class Piece:
    """What one token adds to a reply, or what several do."""

    steps: list
    reasoning: str
    content: str
    finish: str | None


class Reply:
    """The reply to one request. ``whole()`` or ``chunks()`` generates it."""

    def __init__(self, engine, request):
        if "response_format" in request or request.get("n", 1) != 1:
            raise BadRequest("response_format and n are not supported")
        self._engine = engine
        self._request = request
        self._is_chat = "messages" in request
        self._prompt_text = self._rendered_conversation() if self._is_chat else request["prompt"]
        self._prompt = self._prompt_ids()
        self._cache = engine.take_cache(request, self._prompt)
        self._cached_tokens = self._cache.get_seq_length()
        self._tokens = []
        self._calls = []

    def whole(self):
        pieces = list(self._pieces())
        steps = [step for piece in pieces for step in piece.steps]
        reasoning = "".join(piece.reasoning for piece in pieces)
        content = "".join(piece.content for piece in pieces)
        choice = self._choice(Piece(steps, reasoning, content, pieces[-1].finish), "message")
        return {"choices": [choice], "usage": self._usage(), **self._shown_prompt()}

    def chunks(self):
        """Yields the data of each server-sent event."""
        for piece in self._pieces():
            if self._request["model"] == faults.STREAM_LOSES_A_CHARACTER and len(self._tokens) == 2:
                piece = Piece(piece.steps, piece.reasoning, piece.content[1:], piece.finish)
            yield {"choices": [self._choice(piece, "delta")]} | (self._shown_prompt() if len(self._tokens) == 1 else {})
        yield {"choices": [], "usage": self._usage()}

    def _rendered_conversation(self):
        messages = self._request["messages"]
        if self._request["model"] == faults.DROPS_SYSTEM_MESSAGES:
            messages = [message for message in messages if message["role"] != "system"] or messages
        for message in messages:
            for call in message.get("tool_calls", ()):  # the API sends them as text, and a template takes an object
                call["function"]["arguments"] = json.loads(call["function"]["arguments"])
        template = self._engine.tokenizer.apply_chat_template
        return template(messages, tools=self._request.get("tools"), add_generation_prompt=True, tokenize=False)

    def _prompt_ids(self):
        prompt = self._prompt_text
        if isinstance(prompt, str):
            prompt = self._engine.tokenizer.encode(prompt, add_special_tokens=not self._is_chat)
        room = self._engine.context - self._request["max_tokens"]
        if len(prompt) > room and self._request["model"] != faults.CUTS_LONG_PROMPTS:
            raise BadRequest(f"This model's maximum context length is {self._engine.context} tokens.")
        return prompt[-room:]

    def _pieces(self):
        sent_reasoning = sent_content = ""
        with contextlib.closing(self._engine.steps(self._request, self._prompt, self._cache)) as steps:
            for step in steps:
                self._tokens.append(step.token)
                text, finish = self._text_so_far()
                reasoning, content, calls = self._parsed(text)
                if finish and calls:
                    self._calls = calls
                    finish = "tool_calls" if finish == "stop" else finish
                yield Piece([step], reasoning[len(sent_reasoning) :], content[len(sent_content) :], finish)
                sent_reasoning, sent_content = reasoning, content
                if finish:
                    return

    def _text_so_far(self):
        """The text that may be sent, and the finish reason if the reply ends here."""
        text = self._engine.tokenizer.decode(self._tokens, skip_special_tokens=True)
        stops = self._request.get("stop", ())
        if starts := [text.index(stop) for stop in stops if stop in text]:
            return text if self._request["model"] == faults.SHOWS_STOP_STRINGS else text[: min(starts)], "stop"
        if self._tokens[-1] in self._engine.end_tokens and not self._request.get("ignore_eos"):
            return text, "stop"
        if len(self._tokens) == self._request["max_tokens"]:
            return text, "length"
        return _without_start_of_a_stop(text.rstrip(HALF_A_CHARACTER), stops), None

    def _parsed(self, text):
        """The reasoning, the content and the tool calls. Each marker is one token, so none comes in part."""
        reasoning = ""
        if self._is_chat and text.startswith("<think>"):
            reasoning, _, text = text.removeprefix("<think>").partition("</think>")
        if "tools" not in self._request:
            return reasoning, text, []
        written = re.findall(r'<tool_call>\s*\{"name": "(.*?)", "arguments": (.*?)\}\s*</tool_call>', text, re.DOTALL)
        calls = [
            {"index": index, "id": f"call-{index}", "type": "function", "function": {"name": name, "arguments": given}}
            for index, (name, given) in enumerate(written)
        ]
        return reasoning, text.partition("<tool_call>")[0], calls

    def _choice(self, piece, message_key):
        choice = {"index": 0, "finish_reason": piece.finish, "token_ids": [step.token for step in piece.steps]}
        if self._request.get("logprobs"):
            choice["logprobs"] = self._logprobs(piece.steps)
        if not self._is_chat:
            return choice | {"text": piece.content}
        message = {"role": "assistant", "content": piece.content, "reasoning": piece.reasoning}
        return choice | {message_key: message | {"tool_calls": self._calls}}

    def _logprobs(self, steps):
        count = self._request.get("top_logprobs", 0) if self._is_chat else self._request["logprobs"]
        chosen = [_scored(step, step.token) for step in steps]
        likeliest = [[_scored(step, token) for token in step.logprobs.topk(count).indices.tolist()] for step in steps]
        if self._is_chat:
            return {"content": [own | {"top_logprobs": top} for own, top in zip(chosen, likeliest, strict=True)]}
        return {
            "tokens": [own["token"] for own in chosen],
            "token_logprobs": [own["logprob"] for own in chosen],
            "top_logprobs": [{rival["token"]: rival["logprob"] for rival in top} for top in likeliest],
        }

    def _usage(self):
        return {
            "prompt_tokens": len(self._prompt),
            "completion_tokens": len(self._tokens),
            "total_tokens": len(self._prompt) + len(self._tokens),
            "prompt_tokens_details": {"cached_tokens": self._cached_tokens},
        }

    def _shown_prompt(self):
        return {"prompt_token_ids": self._prompt, "prompt_text": self._prompt_text} if self._is_chat else {}


def _scored(step, token):
    return {"token": f"token_id:{token}", "logprob": float(step.logprobs[token])}


def _without_start_of_a_stop(text, stops):
    """Holds back the end of a text that the next tokens may turn into a stop string."""
    for start in range(len(text)):
        if any(stop.startswith(text[start:]) for stop in stops):
            return text[:start]
    return text
