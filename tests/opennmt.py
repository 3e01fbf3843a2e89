"""Train toy models with the real OpenNMT-py, and convert them for CTranslate2 with int8 storage."""

import json
import random
import subprocess

from converted import worker
from inferdiff.worker.environments import Recipe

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
_HEADS_OF_64 = {"heads": 2, "hidden_size": 128, "word_vec_size": 128, "train_steps": 200}
_IN_ATTENTION = _HEADS_OF_64 | {"position_encoding": False}
_LANGUAGE_MODEL = _IN_ATTENTION | {"model_task": "lm", "share_vocab": True, "train_steps": 60}
_LANGUAGE_MODEL |= dict.fromkeys(("encoder_type", "decoder_type"), "transformer_lm")
TRANSLATORS = {
    "heads-of-16": {},
    "sinusoidal": _HEADS_OF_64,
    "relative": _IN_ATTENTION | {"max_relative_positions": 8},
}
# CTranslate2's converter takes these two encodings only in a language model.
GENERATORS = {
    "rotary": _LANGUAGE_MODEL | {"max_relative_positions": -1},
    "alibi": _LANGUAGE_MODEL | {"max_relative_positions": -2},
}
# One process for all, since importing takes longer than training. A checkpoint is a pickle, which is safe to load here
# because the line before wrote it.
_TRAIN = """
import glob, sys
from ctranslate2.converters import OpenNMTPyConverter
from onmt.bin.train import main

for name in sys.argv[1:]:
    sys.argv[1:] = ["-config", f"{name}.yaml"]
    main()
    [checkpoint] = glob.glob(f"{name}_step_*.pt")
    OpenNMTPyConverter(checkpoint, unsafe_deserialization=True).convert(name, quantization="int8")
"""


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
    """Returns the CTranslate2 folder of each model, by its name."""
    python, models = worker("opennmt", RECIPE), TRANSLATORS | GENERATORS
    source, target = write_sentences(folder, "dev", 2000)
    (folder / "source.txt").write_text("\n".join(WORDS))
    (folder / "target.txt").write_text("\n".join(WORDS.values()))
    for name, changes in models.items():
        corpus = {"path_src": str(source)} | ({"path_tgt": str(target)} if name in TRANSLATORS else {})
        files = {"src_vocab": "source.txt", "tgt_vocab": "target.txt", "save_model": name, "data": {"corpus": corpus}}
        (folder / f"{name}.yaml").write_text(json.dumps(SETTINGS | changes | files))
    run = subprocess.run([python, "-c", _TRAIN, *models], cwd=folder, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr[-2000:]
    return {name: folder / name for name in models}
