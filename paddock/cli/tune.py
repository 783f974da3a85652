"""`paddock tune`"""

from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from paddock.affinity import plan, read_limits, read_topology
from paddock.bench.tuning import Candidate, Goal, Trial, best_of, rematch, search
from paddock.cli.options import command as options
from paddock.cli.options.settings import checked_settings, gather, takes_settings
from paddock.cli.options.workload import takes_load
from paddock.contract.engine_config import BlockSize
from paddock.contract.errors import PaddockError
from paddock.contract.setting_types import Count, words
from paddock.controller.setting_definitions import DEFINITIONS, parse
from paddock.controller.setting_sources import to_file
from paddock.controller.settings import Settings

if TYPE_CHECKING:
    from paddock.bench.load import Load

_BLOCK_SIZES = [16, 32, 64, 128, 256]
_BUDGETS = [64, 256, 1024]


def _list_option(flag: str, item: Any, meaning: str) -> options.Decorator:
    kind = options.Parsed("n,n,…", lambda text: [parse(item, one) for one in words(text)])
    return click.option(flag, type=kind, help=meaning)


@takes_settings
@click.command()
@click.argument("name", metavar="MODEL", required=False)
@takes_load
@_list_option("--try-workers", Count, "[default: the plan's, half, twice and four times that]")
@_list_option("--try-block-sizes", BlockSize, "[default: 16,32,64,128,256]")
@_list_option("--try-budgets", Count, "Token budgets. [default: the usual, 64, 256, 1024]")
@click.option("--grid", is_flag=True, help="Try every combination, not one setting at a time.")
@options.count_option("--rounds", default=1, help="Take the median of so many runs. [default: 1]")
@click.option("--max-first-token", type=options.DURATION, help="A goal for the p99 wait, as 2s.")
@click.option("--max-token-gap", type=options.DURATION, help="A goal for the p99 gap, as 200ms.")
@click.option(
    "--output", type=Path, default="paddock.yaml", show_default=True, help="The settings."
)
@click.option("--force", is_flag=True, help="Replace that file, and the plot beside it.")
def tune(
    name: str | None, output: Path, force: bool, grid: bool, rounds: int, **flags: Any
) -> None:
    """Measure MODEL under several settings, and save the best for `paddock serve --config`.

    It takes the flags of `serve`. A setting that is given is not varied.
    """
    from rich.console import Console

    from paddock.bench.load import Load
    from paddock.bench.tuning_report import plot, table

    load, goal = Load.take_from(flags), Goal(flags["max_first_token"], flags["max_token_gap"])
    given, image = gather(flags, name), output.with_name(f"{output.stem}.png")
    settings, texts = checked_settings(given), {key: one.text for key, one in given.items()}
    if not settings.models.model:
        raise click.UsageError("Missing argument 'MODEL'.")
    options.check_outputs([output, image], force)
    if output == image:
        raise PaddockError("--output names the settings file, so it cannot end in .png")
    load.tasks(1000, 0)  # a bad dataset should not cost a start
    if not (can_plot := find_spec("matplotlib") is not None):
        options.warn("there will be no plot, because matplotlib is not installed")
    values = _values(settings, texts, flags)
    texts.pop("cores_per_worker", None)
    # Answers to random tokens go round in circles, which lookup would guess.
    plain = {} if load.dataset else {"prompt_lookup": "false"}
    run = partial(_try, plain | texts, load, rounds)
    trials = search(values, goal, run, grid)
    finals = rematch(trials, goal, run)
    best = best_of(finals, goal) or best_of(trials, goal)
    trials += finals
    Console(markup=False, highlight=False, emoji=False).print(table(trials, best, goal))
    if best is None:
        raise PaddockError(f"no settings worked: {trials[0].error}")
    if best.excess(goal) > 1:
        options.warn("no settings meet the goal at this load, so the nearest are saved")
    kept = {key: text for key, text in texts.items() if DEFINITIONS[key].metavar != "KEY"}
    output.write_text(to_file(kept | _texts(best.candidate)), "utf-8")
    if can_plot:
        plot(trials, best, goal, image)
    saved = f"{output} and {image}" if can_plot else output
    click.echo(f"Saved {saved}. Serve with: paddock serve --config {output}")


def _values(settings: Settings, texts: dict[str, str], flags: dict[str, Any]) -> list[list[int]]:
    from paddock.host.footprint import token_budget

    workers = plan(
        read_topology(),
        read_limits(),
        replace(settings.placement.wishes(settings.engine.device), kv_bytes=None),
    ).workers
    usual, cores = len(workers), sum(worker.threads for worker in workers)
    counts = [count for count in (usual, usual // 2, 2 * usual, 4 * usual) if 0 < count <= cores]
    budgets = [token_budget(settings.engine, workers[0].threads), *_BUDGETS]
    sweeps = [
        (
            flags["try_workers"],
            counts,
            settings.placement.workers or settings.placement.cores_per_worker,
        ),
        (
            flags["try_block_sizes"],
            [settings.engine.block_size, *_BLOCK_SIZES],
            "block_size" in texts,
        ),
        (flags["try_budgets"], budgets, settings.engine.max_num_batched_tokens),
    ]
    return [
        list(dict.fromkeys(asked or (own[:1] if fixed else own))) for asked, own, fixed in sweeps
    ]


def _texts(candidate: Candidate) -> dict[str, str]:
    return {name: str(value) for name, value in candidate._asdict().items()}


def _try(texts: dict[str, str], load: "Load", rounds: int, candidate: Candidate) -> Trial:
    import uvloop

    from paddock.bench.load import Load
    from paddock.bench.targets import GrpcTarget
    from paddock.bench.workloads import Lengths
    from paddock.own_server import own_server

    async def measure(what: Load, seed: int) -> dict[str, Any]:
        target = GrpcTarget(
            server.grpc, None, {"cache_salt": str(seed)}, {"api_key": server.api_key}
        )
        return await what.measure(target, seed)

    click.echo("Trying workers {}, block size {}, budget {}".format(*candidate), err=True)
    short, at_once = Lengths(16, 16), 2 * candidate.workers
    try:
        with own_server(texts | _texts(candidate), options.warn) as server:
            uvloop.run(measure(Load("chat", None, at_once, at_once, short, short), 0))
            return Trial.of(candidate, [uvloop.run(measure(load, 1 + n)) for n in range(rounds)])
    except PaddockError as error:
        return Trial(candidate, error=str(error))
