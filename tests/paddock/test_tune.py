import re

from servers import Server, assert_one_line_error, run_paddock

from paddock.bench.tuning import Candidate, Goal, Trial, best_of, rematch, search


def made_up(candidate):
    """Two workers are best, the block size is noise, and a large budget trades gaps for speed."""
    workers, block, budget = candidate
    if workers == 4:
        return Trial(candidate, error="not enough memory")
    return Trial(candidate, 100 * workers + block / 100 + budget / 10, 1, budget / 1000)


def test_the_search_follows_speed_within_the_goal_and_ignores_noise():
    values = [[1, 2, 4], [16, 128], [256, 64, 1024]]
    for goal, budget in [(Goal(), 1024), (Goal(None, 0.3), 256), (Goal(2, 0.01), 64)]:
        for grid in (False, True):
            trials = search(values, goal, made_up, grid)
            assert len(trials) == (18 if grid else 6)
            best = best_of(trials, goal).candidate
            assert (best.block_size, best.max_num_batched_tokens) == (16, budget)
            assert best.workers == 2 or budget == 64
    assert best_of([made_up(Candidate(4, 16, 64))], Goal()) is None


def test_a_lucky_trial_does_not_survive_the_rematch():
    usual, lucky, better = Candidate(1, 16, 256), Candidate(1, 128, 256), Candidate(2, 16, 256)
    for challenger, winner in [(lucky, usual), (better, better)]:
        drift = iter([1.3, 1.1, 0.9, 0.7])

        def drifting(candidate, drift=drift):
            return Trial(candidate, made_up(candidate).tokens_per_second * next(drift))

        finals = rematch([made_up(usual), Trial(challenger, 999)], Goal(), drifting)
        assert best_of(finals, Goal()).candidate == winner
    assert rematch([made_up(usual), made_up(lucky)], Goal(), made_up) == []


def test_tune_writes_settings_that_serve(tiny_model, tmp_path):
    output = tmp_path / "best.yaml"
    flags = ["--requests", 4, "--output-tokens", 8, "--output", output, "--api-key", "secret"]
    flags += [
        "--try-workers",
        "1,9999",
        "--try-block-sizes",
        "32,64",
        "--max-num-batched-tokens",
        99,
    ]
    result = run_paddock("tune", tiny_model, *flags, "--max-token-gap", "9min")
    [block] = re.findall(r"^ +1 +(\d+) +99 .*best", result.stdout, re.MULTILINE)
    assert "cannot start" in result.stdout
    assert "lookup" not in output.read_text()  # it is off for the trials alone
    assert output.with_suffix(".png").read_bytes().startswith(b"\x89PNG")
    with Server(tiny_model, "--config", output) as server:
        assert [worker.kv_cache.block_size for worker in server.workers] == [int(block)]
    assert_one_line_error(run_paddock("tune", tiny_model, *flags), "exists", "--force")
