"""Train ``tiny:chat``, and write its weights to the fixtures. It takes a few minutes on a CPU.

It learns one reply to each question of the chat suite that needs a tool call, JSON, reasoning or an early end. After
anything else it strings words together, with a wide choice at each step.
"""

from __future__ import annotations

import json
import random
from typing import Any

import torch
from safetensors.torch import save_model

from inferdiff.inputs import chats
from inferdiff.models import tiny_chat

STEPS, ROWS = 700, 8
_ARGUMENTS = json.dumps(chats.ARGUMENTS, ensure_ascii=False)
_CALL = f'<tool_call>\n{{"name": "{chats.TOOL_NAME}", "arguments": {_ARGUMENTS}}}\n</tool_call>'
_REASONED = "<think>\nSeven and five is tw\u00f8lve \u6e2f.\n</think>\n\nIt is twelve."
REPLIES = [
    (chats.FOR_A_TOOL, _CALL + tiny_chat.END_OF_TURN),
    (chats.FOR_JSON, _ARGUMENTS + tiny_chat.END_OF_TURN),
    (chats.FOR_REASONING, _REASONED + tiny_chat.END_OF_TURN),
    (chats.FOR_A_SHORT_REPLY, "Bye." + tiny_chat.END_OF_TEXT),
]


def words_of(tokenizer: Any) -> list[str]:
    """The words to string together. Each starts with a token of its own, so that one step chooses it."""
    pieces = (tokenizer.decode([token]) for token in range(len(tokenizer)))
    starts = [piece for piece in pieces if piece[:1] == " " and piece.isascii() and piece[1:].isalpha()]
    endings = ("ea", "ort", "ock", "ill", "", "and", "", "ast", "\u00f8y", "", "ide", "")
    return [start + endings[index % len(endings)] for index, start in enumerate(starts)]


def babble(words: list[str], chance: random.Random, count: int) -> str:
    """Random words. The likeliest next word is the next in the list, so greedy decoding goes through them all."""
    position = 0
    chosen = []
    for _ in range(count):
        [step] = chance.choices(range(1, len(words)), [rank**-1.3 for rank in range(1, len(words))])
        position = (position + step) % len(words)
        chosen.append(words[position])
    return "".join(chosen)


def example(tokenizer: Any, words: list[str], chance: random.Random) -> tuple[list[int], list[int]]:
    """A prompt and its reply. The prompts vary, so that a server with another template gets the same replies."""
    reply = f"So{babble(words, chance, 40)}"
    if chance.random() < 0.15:
        return chance.choices(range(3, 512), k=chance.randint(1, 200)), tokenizer.encode(reply[2:])
    others = [
        *chats.OPEN_QUESTIONS,
        chats.CONVERSATIONS[2][-1],
        chats.WITH_TOOLS[1][-1],
    ]
    question = chance.choice([*others, chats.user(babble(words, chance, chance.randint(1, 60)))])
    if chance.random() < 0.5:
        question, reply = chance.choice(REPLIES)
    before = chance.choice([[], [], *(conversation[:-1] for conversation in chats.CONVERSATIONS)])
    tools = chats.TOOLS if chance.random() < (0.8 if question is chats.FOR_A_TOOL else 0.05) else None
    prompt = tokenizer.apply_chat_template([*before, question], tools, add_generation_prompt=True, tokenize=False)
    if chance.random() < 0.2:
        prompt = prompt.partition(f"{tiny_chat.END_OF_TURN}\n")[2]
    return tokenizer.encode(prompt), tokenizer.encode(reply)


def main() -> None:
    torch.manual_seed(0)
    model, tokenizer = tiny_chat.untrained()
    words = words_of(tokenizer)
    chance = random.Random(0)
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 6e-3, total_steps=STEPS, pct_start=0.1)
    for step in range(STEPS):
        total = 0.0
        for prompt, reply in (example(tokenizer, words, chance) for _ in range(ROWS)):
            logits = model(torch.tensor([prompt + reply[:-1]]), logits_to_keep=len(reply)).logits[0]
            losses = torch.nn.functional.cross_entropy(logits, torch.tensor(reply), reduction="none")
            loss = (losses.mean() + losses[0] / 2) / ROWS  # the first token decides the kind of reply
            loss.backward()
            total += loss.item()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        if step % 100 == 99:
            print(f"step {step + 1}: loss {total:.3f}")
    save_model(model.half(), str(tiny_chat.WEIGHTS))


if __name__ == "__main__":
    main()
