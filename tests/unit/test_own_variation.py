"""The judge's rules for a server that is its own reference."""

import math
import random

import pytest

from inferdiff.core.serving import ANY_VOCABULARY
from inferdiff.engines.server.pieces import Pieces
from inferdiff.inputs.corpus import sequences_for
from inferdiff.judge import drift, sense, variation
from inferdiff.models.text import Text

SURE = {1: -0.05, 2: -4.0, 3: -5.0, 4: -6.0, 5: -7.0}


def moved(by):
    return SURE, {token: score - by for token, score in SURE.items()}


def exceeded(pairs, floor=0.1):
    return [measure.kind for measure in variation.own_measures(pairs, floor, "They differ") if measure.exceeded]


def test_a_gap_is_judged_by_the_servers_own_floor():
    assert (exceeded(8 * [moved(0.8)]), exceeded(8 * [moved(0.8)], floor=0.3)) == (["own/median"], [])


def test_a_fault_that_sets_in_late_shows_and_a_few_ties_between_experts_do_not():
    assert exceeded(30 * [moved(0)] + 6 * [moved(1)]) == ["own/median"]
    assert exceeded(4 * (5 * [moved(0.05)] + [moved(2)])) == []


def test_one_position_shows_a_sure_token_that_is_gone_or_a_score_that_is_not_finite():
    others = {token + 10: score for token, score in SURE.items()}
    assert exceeded([(SURE, others)]) == exceeded([moved(math.nan)]) == ["own/worst"]


def test_a_server_that_lists_one_token_needs_fewer_hits():
    tokens = 25 * [1] + 75 * [9]
    assert sense.Foresight().after(tokens, 100 * [{1: -1.0}]).is_language
    assert not sense.Foresight().after(tokens, 100 * [SURE]).is_language
    assert not sense.Foresight().after(100 * [1], 100 * [dict.fromkeys(SURE, math.nan)]).is_language


def test_an_unread_position_is_a_miss_unless_it_follows_the_servers_own_output():
    assert sense.Foresight().after([1, 9, 9, 2, 9], [SURE, {}, {}, SURE, {}]) == sense.Foresight(2, 4, 5)


@pytest.mark.parametrize("cut", [150, 1024, 2100, 30_000])
def test_the_length_of_a_cut_is_found(cut):
    reach = sense.reach_of(lambda length: 0.9 * (length <= cut), 50, max(2200, 2 * cut))
    assert (reach.kept <= cut < reach.lost <= 1.05 * cut + 48, reach.is_abrupt) == (True, True)


def test_recall_that_halves_with_each_doubling_is_not_abrupt():
    assert not sense.reach_of(lambda length: min(1, 200 / length), 50, 2200).is_abrupt


def test_a_steady_rate_is_hardly_ever_taken_for_a_later_start():
    draw = random.Random(0)
    later = 0
    for _ in range(300):
        are_wrong = []
        while not drift.is_described(are_wrong):
            are_wrong.append(draw.random() < 0.02)
        later += drift.drift_of(are_wrong).began_later
    assert later <= 15


def test_a_later_start_is_told_with_the_rate_after_it():
    assert drift.drift_of(300 * [False] + 15 * [True, False]) == drift.Drift(300, 15, 30, began_later=True)
    assert drift.drift_of(300 * [False]) is None


def test_pieces_spell_any_text_and_keep_their_ids():
    pieces = Pieces()
    drawn = pieces.decode([3])
    text = "It's 12 o'clock,\n\n    def f_g():  # \u6e2f \U0001f6a2 "
    tokens = pieces.encode_text(text)
    assert (pieces.decode(tokens), pieces.encode_text(text), pieces.decode([3])) == (text, tokens, drawn)


def test_drawn_ids_are_low_where_nothing_tells_the_vocabulary():
    assert max(next(sequences_for(Text(), ANY_VOCABULARY, 500, seed=0))) < 256
