"""The trials of `paddock tune`, as a table and as a plot."""

from collections.abc import Sequence
from pathlib import Path

from rich.table import Column, Table

from paddock.bench.tuning import Goal, Trial


def table(trials: Sequence[Trial], best: Trial | None, goal: Goal) -> Table:
    headings = "workers", "block", "budget", "tokens/s", "p99 first, s", "p99 gap, s"
    made = Table(*(Column(one, justify="right") for one in headings), "", box=None, pad_edge=False)
    for trial in trials:
        figures = (
            f"{trial.tokens_per_second:.1f}",
            f"{trial.first_token:.2f}",
            f"{trial.token_gap:.3f}",
        )
        marks = ["rematch"] * trial.is_rematch + ["best"] * (trial is best)
        marks += ["misses the goal"] * (trial.excess(goal) > 1)
        made.add_row(
            *map(str, trial.candidate),
            *(["-"] * 3 if trial.error else figures),
            trial.error or ", ".join(marks),
            style="bold" if trial is best else None,
        )
    return made


def plot(trials: Sequence[Trial], best: Trial, goal: Goal, path: Path) -> None:
    from matplotlib.figure import Figure

    trials = [trial for trial in trials if trial.error is None]
    labels = [
        "rematch: " * one.is_rematch + "workers {}, block {}, budget {}".format(*one.candidate)
        for one in trials
    ]
    colours = [
        "#1a7f37" if one is best else "#cf8a8a" if one.excess(goal) > 1 else "#8c959f"
        for one in trials
    ]
    figure = Figure(figsize=(11, 1.4 + 0.3 * len(trials)), layout="constrained")
    panels = [
        ("output tokens a second", [one.tokens_per_second for one in trials], None),
        ("p99 time to first token, s", [one.first_token for one in trials], goal.first_token),
        ("p99 gap between tokens, s", [one.token_gap for one in trials], goal.token_gap),
    ]
    for axes, (title, values, most) in zip(figure.subplots(1, 3, sharey=True), panels, strict=True):
        axes.bar_label(axes.barh(labels, values, color=colours), fmt="%.3g", padding=2)
        axes.set_title(title, fontsize="medium")
        axes.margins(x=0.24)
        axes.yaxis.set_inverted(True)
        if most:
            axes.axvline(most, color="black", linestyle=":")
    figure.savefig(path, dpi=110)
