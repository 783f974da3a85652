"""Times OpenVINO GenAI's continuous batching in-process. It runs in the peers' environment.

Reads a line of JSON, [tasks, concurrency], and prints output tokens a second.
"""

import itertools
import json
import sys
import time
from typing import Any

import numpy as np
import openvino
import openvino_genai as genai


def main() -> None:
    scheduler = genai.SchedulerConfig()
    scheduler.cache_size = 2
    scheduler.enable_prefix_caching = True
    pipeline = genai.ContinuousBatchingPipeline(sys.argv[1], scheduler, "CPU")
    ids = itertools.count()

    def start(prompt: list[int], output_tokens: int) -> Any:
        config = genai.GenerationConfig(max_new_tokens=output_tokens, ignore_eos=True)
        return pipeline.add_request(next(ids), openvino.Tensor(np.array([prompt])), config)

    for line in sys.stdin:
        waiting, at_once = json.loads(line)
        running: list[Any] = []
        tokens, started = 0, time.perf_counter()
        while waiting or running:
            while waiting and len(running) < at_once:
                running.append(start(*waiting.pop(0)))
            pipeline.step()
            for handle in [h for h in running if h.get_status() != genai.GenerationStatus.RUNNING]:
                tokens += len(handle.read_all()[0].generated_ids)
                running.remove(handle)
        print(tokens / (time.perf_counter() - started), flush=True)


if __name__ == "__main__":
    main()
