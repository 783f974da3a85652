"""The speeds that `paddock plan` estimates, beside those that `paddock bench` measures."""

import argparse
import json
import subprocess
import sys
from typing import Any

from paddock.own_server import own_server

STREAMS, OUTPUT_TOKENS = 16, 24


def run(*arguments: object) -> Any:
    command = [sys.executable, "-m", "paddock", *map(str, arguments), "--json"]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def compare(settings: dict[str, str], context: int) -> list[str]:
    # All prompts are read in a few steps, so that most steps decode a full batch.
    settings = settings | {
        "workers": "1",
        "max_model_len": str(context),
        "max_num_seqs": str(STREAMS),
        "max_num_batched_tokens": "2048",
        "target_token_gap": "0",
    }
    flags = [f"--{name.replace('_', '-')}={text}" for name, text in settings.items()]
    estimate, cells = run("plan", *flags)["estimate"], []
    with own_server(settings | {"prompt_lookup": "false"}, print) as server:
        for streams, key in ((1, "stream_tokens_per_second"), (STREAMS, "total_tokens_per_second")):
            summary = run(
                *("bench", "--grpc-port", server.grpc.rpartition(":")[2]),
                *("--api-key", server.api_key, "--requests", streams, "--concurrency", streams),
                *("--prompt-tokens", context - OUTPUT_TOKENS, "--output-tokens", OUTPUT_TOKENS),
            )
            measured = 1000 * streams / summary["token_gap_ms"]["median"]
            error = estimate[key] / measured - 1
            cells += [f"{estimate[key]:.1f}", f"{measured:.1f}", f"{error:+.0%}"]
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--weights", nargs="+", default=["bf16", "int8", "int4"])
    parser.add_argument("--context", type=int, default=512, help="tokens in a stream, up to 512")
    parser.add_argument("--doctor-report", help="take the rates from this file")
    options = parser.parse_args()
    settings = {"model": options.model}
    if options.doctor_report:
        settings["doctor_report"] = options.doctor_report
    columns = "estimated | measured | error"
    print(f"| weights | one stream: {columns} | {STREAMS} streams: {columns} |")
    for weights in options.weights:
        cells = compare(settings | {"weights": weights}, options.context)
        print(f"| {' | '.join([weights, *cells])} |", flush=True)


if __name__ == "__main__":
    main()
