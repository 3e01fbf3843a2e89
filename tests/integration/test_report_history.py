"""Real runs into one folder tell what is new and what is fixed."""

import faults
from helpers import session_of


def test_real_runs_with_other_seeds_go_from_green_to_new_to_fixed(tmp_path):
    plants = (None, faults.one_attention_scale_10_percent_high, None)
    green, red, mended = (
        session_of("tiny:llama", "[dynamic]", plant=plant, seed=seed, out=tmp_path, diagnose=0).text
        for seed, plant in enumerate(plants)
    )
    assert "Since" not in green
    assert "1 new, 0 fixed" in red
    assert "0 new, 1 fixed" in mended
