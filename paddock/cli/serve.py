"""`paddock serve`"""

from typing import Any

import click

from paddock.cli import options
from paddock.controller.settings import Settings


@click.command(context_settings={"show_default": True})
@click.argument("model")
@click.option("--revision", metavar="REV", help="A branch, tag or commit of a model on the hub.")
@click.option("--served-model-name", metavar="NAME", help="What requests call it. [default: MODEL]")
@options.count_option("--workers", help="How many workers. [default: one for each NUMA node]")
@options.count_option("--cores-per-worker", help="Make as many workers of N cores as fit.")
@options.count_option("--cores", help="Use N cores in all, that no other Paddock holds.")
@click.option("--memory-nodes", type=options.MEMORY_NODES, help="Use only this memory.")
@click.option("--cpuset", type=options.CPU_LIST, help="Use only these CPUs, such as 0-15,32-47.")
@click.option(
    "--weights",
    type=click.Choice(["auto", "bf16", "f16", "f32", "int8", "int4"]),
    default=Settings.weights,
    help="The weights' format in memory; auto is the checkpoint's own.",
)
@click.option(
    "--backend",
    type=click.Choice(["native", "torch"]),
    default=Settings.backend,
    help="Our kernels, or their reference in PyTorch.",
)
@click.option(
    "--instruction-set",
    metavar="NAME",
    default=Settings.instruction_set,
    help="Force other kernels, such as avx2, neon or amx.",
)
@click.option(
    "--block-size",
    type=options.BLOCK_SIZE,
    default=Settings.block_size,
    help="Tokens in a KV block, a multiple of 16.",
)
@click.option(
    "--kv-cache-dtype",
    type=click.Choice(["auto", "f16", "bf16", "f32", "int8"]),
    default=Settings.kv_cache_dtype,
    help="The format of keys and values; auto is f16.",
)
@click.option(
    "--kv-cache-size",
    type=options.SIZE,
    help="Each worker's KV cache, such as 2GiB. [default: from free memory]",
)
@options.count_option(
    "--max-model-len", help="The most tokens in a prompt and its answer. [default: the model's]"
)
@options.count_option(
    "--max-num-batched-tokens", help="A step's token budget. [default: from the worker's cores]"
)
@options.count_option(
    "--max-num-seqs", help="The most sequences in a worker's batch.", default=Settings.max_num_seqs
)
@click.option(
    "--enable-prefix-caching/--no-enable-prefix-caching",
    default=Settings.enable_prefix_caching,
    help="Reuse the KV blocks of prompts that start alike.",
)
@options.host_option
@options.grpc_port_option
@click.option(
    "--http-port", type=options.PORT, metavar="PORT", default=Settings.http_port, help="For HTTP."
)
def serve(**given: Any) -> None:
    """Serve MODEL, a Hugging Face name or a folder, over gRPC and HTTP."""
    from paddock.cli.startup_display import StartupDisplay
    from paddock.controller import server

    with StartupDisplay() as display:
        server.serve(Settings(**given), display)
