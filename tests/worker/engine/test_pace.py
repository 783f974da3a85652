import pytest

from paddock.worker.engine.pace import Pace


def settle(pace, streams, least, per_token):
    """Steps a made-up engine through a long prompt, and returns its last step's tokens and time."""
    pace.observe(1, least)
    for _ in range(40):
        tokens = pace.budget(streams)
        pace.observe(tokens, seconds := least + tokens * per_token)
    return tokens, seconds


@pytest.mark.parametrize("per_token", [1e-4, 2e-3, 8e-3])
def test_steps_come_to_take_the_target(per_token):
    assert settle(Pace(0.3), 4, 0.03, per_token)[1] == pytest.approx(0.3, rel=0.03)


def test_a_target_out_of_reach_still_lets_prompts_through():
    assert settle(Pace(0.01), 1, 1.0, 0.002)[0] > 150
    assert settle(Pace(0.01), 100, 0.005, 0.005)[0] == 150


def test_nothing_is_limited_without_a_stream_or_a_target():
    for target, streams in [(0.1, 0), (0, 3)]:
        pace = Pace(target)
        pace.observe(100, 1.0)
        assert pace.budget(streams) is None
