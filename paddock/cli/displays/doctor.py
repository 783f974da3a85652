"""The doctor's report, for people."""

from collections.abc import Iterable, Iterator, Sequence

from rich.console import Console, RenderableType
from rich.padding import Padding
from rich.table import Column, Table

from paddock.affinity.notation import counted, format_size
from paddock.doctor.measurements import FORMATS
from paddock.doctor.report import Decode, Report

_Section = tuple[str, Sequence[RenderableType]]


def draw(report: Report) -> None:
    console, system = Console(markup=False, highlight=False, emoji=False), report.system
    console.print(
        f"\n{system['processor'] or system['architecture']}: {system['allowed_cores']} of "
        f"{counted(system['cores'], 'core')}, {counted(len(system['nodes']), 'node')}, "
        f"{format_size(system['free_bytes'])} free"
    )
    for title, parts in (*_measurements(report), *_scaling(report), *_verdicts(report)):
        if parts:
            console.print(f"\n{title}", style="bold")
        for part in parts:
            if isinstance(part, str):  # unbroken, since it may hold a command
                console.print(f"  {part}", soft_wrap=True)
            else:
                console.print(Padding(part, (0, 0, 0, 2), expand=False))


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> list[Table]:
    """None, without rows."""
    first, *others = headings
    table = Table(
        first, *(Column(one, justify="right") for one in others), box=None, pad_edge=False
    )
    for row in rows:
        table.add_row(*row)
    return [table] if table.rows else []


def _figure(value: float | None, unit: float = 1) -> str:
    if value is None:
        return "-"
    scaled = value / unit
    return f"{scaled:,.{0 if scaled >= 100 else 1 if scaled >= 10 else 2}f}"


def _measurements(report: Report) -> Iterator[_Section]:
    kernels = (
        [
            one.instruction_set + " (used)" * (one.instruction_set == report.instruction_set),
            "FAILED" if one.defect else "passed",
            *(_figure(one.core_products_per_second.get(form), 1e9) for form in FORMATS),
        ]
        for one in report.kernels
    )
    title = "Instruction sets, and one core's billions of multiply-adds a second"
    yield title, _table(["set", "check", *FORMATS], kernels)
    rates = [
        [
            f"node {one.node}, {one.kind.upper()}",
            counted(one.threads, "core") + f" of node {one.readers_node}" * one.is_remote,
            _figure(one.bytes_per_second, 1e9),
        ]
        for one in report.bandwidths
    ]
    if speed := report.core_bytes_per_second:
        rates.append(["the fastest node", "1 core", _figure(speed, 1e9)])
    yield "Memory bandwidth", _table(["memory", "read by", "GB/s"], rates)
    barriers = (
        [one.reach, str(one.threads), _figure(one.seconds, 1e-6)] for one in report.barriers
    )
    yield "Barriers", _table(["within one", "cores", "microseconds"], barriers)


def _decode(speed: Decode) -> str:
    estimates = f"{_figure(speed.estimated)}, {_figure(speed.estimated_without_report)}"
    return f"{_figure(speed.measured)} ({estimates})"


def _scaling(report: Report) -> Iterator[_Section]:
    by_model = report.scaling_by_model()
    for index, (model, points) in enumerate(by_model.items(), 1):
        batch = f"{points[0].batch.streams} streams"
        rows = (
            [
                str(one.threads),
                str(one.teams),
                _decode(one.stream),
                "-" if one.bandwidth_share is None else f"{one.bandwidth_share:.0%}",
                _decode(one.batch),
                _figure(one.prefill_tokens_per_second),
            ]
            for one in points
        )
        table = _table(["cores", "teams", "1 stream", "bandwidth", batch, "prefill"], rows)
        key = ["In brackets: the planner's estimates, with this report and without it."]
        title = f"{model} in {report.weights}: tokens/s, scaled from a few random layers"
        yield title, [*table, *key * (index == len(by_model))]


def _verdicts(report: Report) -> Iterator[_Section]:
    lines = [
        line for one in report.findings for line in (f"- {one.problem}", f"  Fix: {one.remedy}")
    ]
    yield "Host settings", lines or ["None was found that costs speed."]
    yield "Notes", [f"- {note}" for note in report.notes]
    yield "Failed or left out", [f"- {one.measurement}: {one.cause}" for one in report.failures]
