"""Times questions about an image, here and with transformers' `generate`, on the same cores."""

import argparse
import os
import time
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib

import paddock

PHOTOGRAPH = Path(matplotlib.get_data_path(), "sample_data", "grace_hopper.jpg")
QUESTIONS = "Describe this image in detail.", "What is the person wearing?"
TOKENS = 64


class Times(NamedTuple):
    first_token: float
    whole: float
    tokens: list[int]


def chat(image: Path, question: str) -> list[dict[str, Any]]:
    parts = [{"type": "image", "path": str(image)}, {"type": "text", "text": question}]
    return [{"role": "user", "content": parts}]


def ask(engine: paddock.Engine, messages: list[dict[str, Any]], salt: str, tokens: int) -> Times:
    started, first, made = time.perf_counter(), 0.0, list[int]()
    engine.add_request(
        messages, max_tokens=tokens, min_tokens=tokens, temperature=0, cache_salt=salt
    )
    while engine.has_unfinished_requests():
        for response in engine.step():
            first = first or time.perf_counter() - started
            made += response.choices[0].token_ids
    return Times(first, time.perf_counter() - started, made)


def longest_gap(engine: paddock.Engine, messages: list[dict[str, Any]]) -> tuple[float, float]:
    """Between a stream's tokens while an image is encoded: the median, and the longest."""
    stream = engine.add_request("Once upon a time", ignore_eos=True)
    engine.step()
    imaged, gaps = engine.add_request(messages, cache_salt="beside a stream"), list[float]()
    engine.step()
    time.sleep(1)  # the file is scaled on another thread, and then the encoder starts
    while len(gaps) < 15:
        started = time.perf_counter()
        engine.step()
        gaps.append(time.perf_counter() - started)
    engine.abort(stream)
    engine.abort(imaged)
    return sorted(gaps)[len(gaps) // 2], max(gaps)


def load_peer(name: str, dtype: str, edge: int) -> tuple[Any, Any]:
    import torch
    import transformers

    torch.set_num_threads(len(os.sched_getaffinity(0)))
    loaders: Any = transformers.AutoModelForImageTextToText, transformers.AutoProcessor
    model = loaders[0].from_pretrained(name, dtype=getattr(torch, dtype))
    model.generate(torch.tensor([[5, 6, 7]]), max_new_tokens=2)
    return model, loaders[1].from_pretrained(name, size={"longest_edge": edge})


def ask_peer(model: Any, processor: Any, messages: list[dict[str, Any]]) -> Times:
    started = time.perf_counter()
    inputs = processor.apply_chat_template(
        messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    ).to(model.dtype)
    made = model.generate(**inputs, min_new_tokens=TOKENS, max_new_tokens=TOKENS, do_sample=False)
    return Times(0, time.perf_counter() - started, made[0, -TOKENS:].tolist())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--image", type=Path, default=PHOTOGRAPH)
    parser.add_argument("--edge", type=int, default=2048, help="the longer side, in pixels")
    parser.add_argument("--weights", default="auto")
    parser.add_argument("--peers", nargs="*", default=["float32", "bfloat16"], help="their dtypes")
    arguments = parser.parse_args()
    first, second = map(partial(chat, arguments.image), QUESTIONS)

    engine = paddock.Engine(
        arguments.model,
        weights=arguments.weights,
        max_image_edge=arguments.edge,
        prompt_lookup=False,
    )
    engine.generate("Warm the caches up.", max_tokens=2)
    ours, again = ask(engine, first, "", TOKENS), ask(engine, second, "", 1)
    print(f"Paddock: {ours.whole:.2f} s, and the first token after {ours.first_token:.2f} s")
    sooner = ours.first_token / again.first_token
    print(f"a second question: after {again.first_token:.3f} s, {sooner:.0f} times sooner")
    median, longest = longest_gap(engine, first)
    print(f"a stream beside the encoder: gaps of {median:.3f} s, and at most {longest:.3f} s")
    for dtype in arguments.peers:
        theirs = ask_peer(*load_peer(arguments.model, dtype, arguments.edge), first)
        same = "the same" if theirs.tokens == ours.tokens else "other"
        ratio = theirs.whole / ours.whole
        print(
            f"transformers, {dtype}: {theirs.whole:.2f} s, {ratio:.2f} times as long; {same} tokens"
        )


if __name__ == "__main__":
    main()
