"""`paddock doctor`"""

import sys
from pathlib import Path

import click

from paddock.cli.options import command as options
from paddock.contract.engine_config import WEIGHT_FORMATS, EngineConfig
from paddock.contract.errors import PaddockError


@click.command()
@click.option(
    "--output", type=Path, default="paddock-doctor.json", show_default=True, help="The report."
)
@click.option("--force", is_flag=True, help="Replace that file, and the plot beside it.")
@click.option(
    "--weights",
    type=click.Choice(WEIGHT_FORMATS),
    default="bf16",
    show_default=True,
    help="The format of the models that are timed.",
)
@click.option(
    "--instruction-set", default="auto", metavar="NAME", help="Time them with other kernels."
)
@click.option(
    "--time-limit",
    type=options.DURATION,
    default="5m",
    show_default=True,
    help="Leave out what has not been measured by then.",
)
def doctor(
    output: Path, force: bool, weights: str, instruction_set: str, time_limit: float
) -> None:
    """Check this machine's kernels, measure its speed, and name settings that cost some.

    It downloads nothing and sends nothing. Run it while the machine is idle.
    """
    from paddock.cli.displays.doctor import draw
    from paddock.doctor import examination
    from paddock.doctor.machine import Machine
    from paddock.doctor.plot import plot

    if time_limit <= 0:
        raise click.BadParameter("it must be more than 0", param_hint="'--time-limit'")
    image = output.parent / f"{output.stem}.svg"
    if image == output:
        raise PaddockError("--output names the JSON report, so it cannot end in .svg")
    options.check_outputs([output, image], force)
    config = EngineConfig(weights=weights, instruction_set=instruction_set)
    report = examination.Examination(
        Machine(),
        examination.REAL_SHAPES,
        config,
        time_limit,
        lambda name: click.echo(f"Now: {name}", err=True),
    ).run()
    draw(report)
    for path, text in ((output, report.to_json()), (image, plot(report))):
        try:
            path.write_text(text + "\n", "utf-8")
        except OSError as error:
            raise PaddockError(f"cannot write {path}: {error.strerror}") from None
    click.echo(f"\nSaved {output}, and its plot as {image}.")
    if report.measured:
        click.echo(f"Plan with it: paddock plan MODEL --doctor-report {output}")
    if report.failures:
        sys.exit(1)
