"""Plots a report's scaling as SVG, since a default install has no plotting library."""

import math
from collections.abc import Iterator, Sequence
from html import escape
from typing import NamedTuple

from paddock.doctor.report import Report, Scaling

# Of a panel with its margins, and of the area inside its axes.
_CELL_WIDTH, _CELL_HEIGHT, _WIDTH, _HEIGHT = 320, 250, 240, 170
_LEFT, _TOP = 60, 100


class _Style(NamedTuple):
    label: str
    colour: str
    dashes: str


_MEASURED = _Style("measured", "#0969da", "none")
_ESTIMATED = _Style("estimated with this report", "#bc4c00", "7 4")
_TYPICAL = _Style("estimated without it", "#6e7781", "2 4")
_Lines = dict[_Style, list[float | None]]


def plot(report: Report) -> str:
    by_model = report.scaling_by_model()
    kernels = f"{report.instruction_set} kernels, {report.weights} weights"
    parts = [_text(20, 26, f"{report.system['processor']}: {kernels}", "start", 16)]
    for index, style in enumerate((_MEASURED, _ESTIMATED, _TYPICAL)):
        x = 20 + 240 * index
        parts += [_line([(x, 48), (x + 30, 48)], style), _text(x + 38, 52, style.label, "start")]
    for row, (model, points) in enumerate(by_model.items()):
        for column, (title, lines) in enumerate(_panels(points).items()):
            left, top = _LEFT + column * _CELL_WIDTH, _TOP + row * _CELL_HEIGHT
            panel = _panel(f"{model}, {title}: tokens/s", [one.threads for one in points], lines)
            parts += [f'<g transform="translate({left} {top})">', *panel, "</g>"]
    size = f'width="{3 * _CELL_WIDTH}" height="{_TOP + len(by_model) * _CELL_HEIGHT - 30}"'
    start = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif">'
    return "\n".join([start, f'<rect {size} fill="white"/>', *parts, "</svg>"])


def _panels(points: list[Scaling]) -> dict[str, _Lines]:
    batch = f"{points[0].batch.streams} streams"
    decodes = {"1 stream": [one.stream for one in points], batch: [one.batch for one in points]}
    panels: dict[str, _Lines] = {
        title: {
            _TYPICAL: [one.estimated_without_report for one in speeds],
            _ESTIMATED: [one.estimated for one in speeds],
            _MEASURED: [one.measured for one in speeds],
        }
        for title, speeds in decodes.items()
    }
    return panels | {"prefill": {_MEASURED: [one.prefill_tokens_per_second for one in points]}}


def _panel(title: str, threads: list[int], lines: _Lines) -> Iterator[str]:
    """Both axes start at 0, so perfect scaling is a straight line."""
    xs = _ticks(threads[-1], least_step=1)
    ys = _ticks(max(value or 0 for values in lines.values() for value in values))

    def at(x: float, y: float) -> tuple[float, float]:
        return _WIDTH * x / xs[-1], _HEIGHT * (1 - y / ys[-1])

    yield _text(_WIDTH / 2, -12, title)
    yield _text(_WIDTH / 2, _HEIGHT + 34, "cores")
    yield from (_text(at(x, 0)[0], _HEIGHT + 17, f"{x:g}") for x in xs)
    for y in ys:
        yield _line([at(0, y), at(xs[-1], y)], _Style("", "#d8dee4", "none"), width=1)
        yield _text(-8, at(0, y)[1] + 4, f"{y:g}", "end")
    for style, values in lines.items():
        points = [at(x, y) for x, y in zip(threads, values, strict=True) if y is not None]
        yield _line(points, style)
        for x, y in points:
            yield f'<circle cx="{x:.1f}" cy="{y:.1f}" r="3" fill="{style.colour}"/>'


def _ticks(most: float, least_step: float = 0) -> list[float]:
    """Up to six round numbers, from 0 to at least `most`."""
    unit = 10 ** math.floor(math.log10(most / 5))
    step = max(least_step, next(n * unit for n in (1, 2, 5, 10) if 5 * n * unit >= most))
    return [index * step for index in range(math.ceil(most / step) + 1)]


def _line(points: Sequence[tuple[float, float]], style: _Style, width: int = 2) -> str:
    path = " ".join(f"{x:.1f},{y:.1f}" for x, y in points)
    stroke = f'stroke="{style.colour}" stroke-width="{width}" stroke-dasharray="{style.dashes}"'
    return f'<polyline points="{path}" fill="none" {stroke}/>'


def _text(x: float, y: float, text: str, anchor: str = "middle", size: int = 12) -> str:
    place = f'x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}"'
    return f'<text {place} font-size="{size}">{escape(text)}</text>'
