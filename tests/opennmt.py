"""Train a toy translation model with the real OpenNMT-py, and convert it for CTranslate2 with int8 storage."""

import json
import random
import subprocess

from converted import worker
from inferdiff.environments import Recipe

# Its own pins would bring a torch of 2024.
RECIPE = Recipe(
    "onmt.bin.train",
    pip=(
        ("--no-deps", "OpenNMT-py==3.5.1"),
        ("numpy<2", "configargparse", "pyonmttok", "rapidfuzz", "pyahocorasick", "fasttext-wheel", "spacy<3.8", "six"),
    ),
    inherits=True,
)
WORDS = dict(
    zip(
        ["one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "red", "blue", "boat", "bird"],
        [
            "eins",
            "zwei",
            "drei",
            "vier",
            "fünf",
            "sechs",
            "sieben",
            "acht",
            "neun",
            "zehn",
            "rot",
            "blau",
            "Boot",
            "Vogel",
        ],
        strict=True,
    )
)
SETTINGS = {
    "encoder_type": "transformer",
    "decoder_type": "transformer",
    "self_attn_type": "scaled-dot",
    "position_encoding": True,
    "layers": 2,
    "heads": 4,
    "hidden_size": 64,
    "word_vec_size": 64,
    "transformer_ff": 128,
    "dropout": 0.0,
    "attention_dropout": 0.0,
    "optim": "adam",
    "learning_rate": 0.002,
    "param_init": 0,
    "param_init_glorot": True,
    "batch_size": 32,
    "bucket_size": 2000,
    "num_workers": 0,
    "train_steps": 400,
    "seed": 1,
}


def write_sentences(folder, split, count):
    """Word-for-word translations, in the layout of Flores-200."""
    chance = random.Random(split)
    sentences = [chance.choices(list(WORDS), k=chance.randint(3, 8)) for _ in range(count)]
    (folder / split).mkdir()
    source, target = folder / split / f"eng_Latn.{split}", folder / split / f"deu_Latn.{split}"
    source.write_text("".join(" ".join(words) + "\n" for words in sentences))
    target.write_text("".join(" ".join(map(WORDS.get, words)) + "\n" for words in sentences))
    return source, target


def train(folder):
    """Returns the CTranslate2 folder."""
    python = worker("opennmt", RECIPE)
    source, target = write_sentences(folder, "dev", 2000)
    (folder / "source.txt").write_text("\n".join(WORDS))
    (folder / "target.txt").write_text("\n".join(WORDS.values()))
    files = {"src_vocab": "source.txt", "tgt_vocab": "target.txt", "save_model": "toy"}
    data = {"corpus": {"path_src": str(source), "path_tgt": str(target)}}
    (folder / "toy.yaml").write_text(json.dumps(SETTINGS | files | {"data": data}))
    checkpoint = f"toy_step_{SETTINGS['train_steps']}.pt"
    # The checkpoint is a pickle, which is safe to load here because the line before wrote it.
    convert = ["--model_path", checkpoint, "--output_dir", "int8", "--quantization", "int8", "--unsafe_deserialization"]
    for command in (["onmt.bin.train", "-config", "toy.yaml"], ["ctranslate2.converters.opennmt_py", *convert]):
        run = subprocess.run([python, "-m", *command], cwd=folder, capture_output=True, text=True)
        assert run.returncode == 0, run.stderr[-2000:]
    return folder / "int8"
