"""Prints the tables of saved comparisons, and draws the README's chart. Later files win."""

import argparse
import json
import statistics
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from contenders import PADDOCK

# These describe Paddock alone. Every other measure is a speed, in tokens a second.
FACTS = {
    "memory": ("weights in memory, over the file", "{:.2f}"),
    "load": ("load, GB/s", "{:.1f}"),
    "share": ("one stream's share of the bandwidth", "{:.0%}"),
    "bandwidth": ("bandwidth, GB/s", "{:.0f}"),
}
_CHARTED = {"prefill": "prefill", "stream": "one stream", "batch": "a batch of 16"}


class Cell(NamedTuple):
    model: str
    weights: str
    measure: str
    rounds: dict[str, list[float]]  # by server, and paired by position

    @property
    def best_peer(self) -> str | None:
        peers = [name for name in self.rounds if name != PADDOCK]
        return max(peers, key=lambda name: statistics.median(self.rounds[name]), default=None)

    @property
    def ratios(self) -> list[float]:
        if (peer := self.best_peer) is None:
            return []
        return [a / b for a, b in zip(self.rounds[PADDOCK], self.rounds[peer], strict=True)]

    def __str__(self) -> str:
        form = FACTS[self.measure][1] if self.measure in FACTS else "{:.1f}"
        medians = (
            f"{name} {form.format(statistics.median(one))}" for name, one in self.rounds.items()
        )
        ratio = f"; ratio {_spread(self.ratios, '{:.2f}')}" if self.ratios else ""
        return f"{self.model} {self.weights} {self.measure}: {', '.join(medians)}{ratio}"


def read(files: Iterable[Path]) -> list[Cell]:
    return _merged(Cell(**one) for file in files for one in json.loads(file.read_text()))


def record(cell: Cell, file: Path | None) -> Cell:
    """Saves at once, so that an interrupted run keeps what it has measured."""
    print(cell, flush=True)
    if file:
        cells = _merged([*read([file] if file.exists() else []), cell])
        file.write_text("[\n" + ",\n".join(json.dumps(one._asdict()) for one in cells) + "\n]\n")
    return cell


def _merged(cells: Iterable[Cell]) -> list[Cell]:
    """A cell is replaced whole, so that a ratio never pairs turns of different runs."""
    return list({cell[:3]: cell for cell in cells}.values())


def _spread(values: list[float], form: str) -> str:
    median, low, high = (form.format(pick(values)) for pick in (statistics.median, min, max))
    return f"{median} ({low} to {high})" if values[1:] else median


def _print_table(title: str, texts: dict[tuple[str, ...], str], *labels: str) -> None:
    """A key is a row's labels, and then its column."""
    if not texts:
        return
    columns = list(dict.fromkeys(key[-1] for key in texts))
    lines = [[*labels, *columns], ["---"] * (len(labels) + len(columns))]
    for row in dict.fromkeys(key[:-1] for key in texts):
        lines.append([*row, *(texts.get((*row, column), "") for column in columns)])
    print(f"\n{title}\n", *(f"| {' | '.join(line)} |" for line in lines), sep="\n")


def print_tables(cells: list[Cell]) -> None:
    ratios: dict[tuple[str, ...], str] = {}
    facts: dict[tuple[str, ...], str] = {}
    speeds: dict[tuple[str, ...], str] = {}
    for cell in cells:
        if cell.measure in FACTS:
            title, form = FACTS[cell.measure]
            facts[cell.model, cell.weights, title] = _spread(cell.rounds[PADDOCK], form)
            continue
        if cell.ratios:
            ratios[cell[:3]] = _spread(cell.ratios, "{:.2f}")
        for name, values in cell.rounds.items():
            speeds[*cell[:3], name] = f"{statistics.median(values):.1f}"
    _print_table("Tokens a second, medians:", speeds, "model", "weights", "measure")
    _print_table("Paddock's memory and bandwidth:", facts, "model", "weights")
    _print_table("Paddock over the best peer, median and range:", ratios, "model", "weights")


def draw(cells: list[Cell], path: Path) -> None:
    from matplotlib.figure import Figure

    cells = [cell for cell in cells if cell.measure in _CHARTED and cell.ratios]
    if not cells:
        raise SystemExit(f"the chart needs a peer's results for {' or '.join(_CHARTED)}")
    models = list(dict.fromkeys(cell.model for cell in cells))
    kinds = list(dict.fromkeys(cell.weights for cell in cells))
    figure, width = Figure(figsize=(12, 3.6), layout="constrained"), 0.8 / len(models)
    panels = figure.subplots(1, len(_CHARTED), sharey=True, squeeze=False)[0]
    legend = {}
    for axes, (measure, title) in zip(panels, _CHARTED.items(), strict=True):
        for cell in (cell for cell in cells if cell.measure == measure):
            rank, median = models.index(cell.model), statistics.median(cell.ratios)
            x = kinds.index(cell.weights) + (rank - (len(models) - 1) / 2) * width
            legend[cell.model] = axes.bar(x, median, width, color=f"C{rank}")
            axes.vlines(x, min(cell.ratios), max(cell.ratios), color="black", linewidth=1)
        axes.axhline(1, color="black", linewidth=0.8, linestyle="--")
        axes.set_title(title)
        axes.set_xticks(range(len(kinds)), kinds, fontsize=8)
        axes.spines[["top", "right"]].set_visible(False)
    peers = {name.removesuffix("-rtr") for cell in cells for name in cell.rounds} - {PADDOCK}
    panels[0].set_ylabel(f"Paddock's speed over the best of\n{' and '.join(sorted(peers))}")
    figure.legend(legend.values(), legend, loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path, nargs="+", help="as --results wrote them")
    parser.add_argument("--chart", type=Path, help="where to draw it; needs matplotlib")
    arguments = parser.parse_args()
    print_tables(cells := read(arguments.files))
    if arguments.chart:
        draw(cells, arguments.chart)


if __name__ == "__main__":
    main()
