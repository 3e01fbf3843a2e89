import pytest

from inferdiff.judge.repetition import measure_repetition, new_flags

DEGENERATE = [
    ("sss of of of of", "loop"),
    ("sss of of of", "loop"),
    ("ssmmmmmmmm", "character run"),
    ("The answer is" + " " * 30, "whitespace run"),
    ("a" + "\n" * 20 + "b", "whitespace run"),
    ("答案是" + "\u3000" * 20 + "好", "whitespace run"),
    ("｟newline｠" * 5, "loop"),
    ("<|im_start|>" * 3, "control tokens"),
    ("<unk><unk>", "control tokens"),
    ("<s>" * 6, "loop"),
    ("这是的的的的的的的的", "character run"),
    ("我不知道我不知道我不知道我不知道", "loop"),
    ("и и и и и и", "loop"),
    ("ماذا ماذا ماذا ماذا", "loop"),
    ("ไม่รู้ไม่รู้ไม่รู้ไม่รู้", "loop"),
    ("नहीं" * 5, "loop"),
    ("कि" * 8, "character run"),
    ("e\u0301" * 8, "character run"),
    ("👍🏽" * 12, "character run"),
    ("!!!!!!!!!!!!", "character run"),
    ("I do not know. " * 3, "loop"),
    ("we went to the shop and then " * 2 + "so " + "we went to the shop and then " * 2, "repeated phrases"),
    ("", "empty"),
    (" \n", "empty"),
]
HEALTHY = [
    "The lead singer of Coldplay is Chris Martin.",
    "That cost 1000000 dollars, which is very very much... Hmm!!!",
    "def f(x):\n    for a in x:\n        for b in a:\n            for c in b:\n                print(c)\n",
    "| name | size |\n|------------|------------|\n| first row of the table | 12 |",
    "今天天气很好，我们一起去公园散步吧。",
    "Поезд уходит в семь, а до станции десять минут.",
    "รถไฟออกตอนเจ็ดโมงเช้า",
    "if a <b and c> d: pass",
]


@pytest.mark.parametrize(("text", "flag"), DEGENERATE)
def test_degenerate_text_is_flagged(text, flag):
    signs = measure_repetition(text)
    assert flag in signs.flags
    assert flag in new_flags(signs, measure_repetition(HEALTHY[0]))


@pytest.mark.parametrize("text", HEALTHY)
def test_ordinary_text_is_not(text):
    assert measure_repetition(text).flags == ()


@pytest.mark.parametrize(("text", "flag"), DEGENERATE)
def test_what_the_reference_shares_is_not_held_against_the_engine(text, flag):
    assert new_flags(measure_repetition(text), measure_repetition(text)) == []


def test_a_slightly_longer_loop_is_shared_and_a_much_longer_one_is_not():
    reference = measure_repetition("It is very very very cold out there on the pier at night")
    assert new_flags(measure_repetition("It is very very very very cold"), reference) == []
    assert "loop" in new_flags(measure_repetition("It is" + " very" * 12), reference)


def test_a_models_own_control_tokens_count():
    assert measure_repetition("a [gMASK] b", control_tokens=["[gMASK]"]).control_tokens == 1


def test_the_figures():
    signs = measure_repetition("so of of of of of", cut_off=True)
    assert (signs.loop_unit, signs.loop_repeats, signs.repeated_ngrams, signs.cut_off) == (" of", 5, 0.5, True)
    assert measure_repetition("ab " * 100).compression_ratio > 10 > measure_repetition(HEALTHY[0]).compression_ratio
