"""The arithmetic of the vLLM benchmark's table."""

from engine import US, Load, table


def test_the_ratio_is_over_the_best_other_backend() -> None:
    rates = {Load(1, 128, 128): {US: 300.0, "A": 400.0, "B": 200.0}, Load(8, 8192, 1): {US: 90.0, "A": 30.0, "B": 60.0}}
    *_, decoding, prompts = table([US, "A", "B"], rates)
    assert decoding == "| 1 x (128 + 128) | new | 300 | 400 | 200 | 0.750 |"
    assert prompts == "| 8 x (8192 + 1) | all | 90 | 30 | 60 | 1.500 |"


def test_prompts_count_only_where_nothing_is_decoded() -> None:
    assert (Load(64, 1024, 128).tokens, Load(8, 8192, 1).tokens) == (64 * 128, 8 * 8193)
