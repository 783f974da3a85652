"""Runs in the peers' environment. Each line that it reads is a list of calls, of several texts.

Both libraries sort a call's texts by length and take them eight at a time, which pads least.
"""

import json
import os
import sys
import tempfile
import time
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

BATCH, THREADS = 8, len(os.sched_getaffinity(0))
Embed = Callable[[list[str]], Any]


def with_torch(model: Any, weights: str) -> Embed:
    torch = import_module("torch")
    if weights == "int8":
        model = torch.ao.quantization.quantize_dynamic(model, {torch.nn.Linear}, torch.qint8)
    return lambda texts: model.encode(texts, batch_size=BATCH)


def with_onnx(model: Any, weights: str) -> Embed:
    """With fused attention and norms, for a model that takes the mean."""
    torch, runtime = import_module("torch"), import_module("onnxruntime")
    inner = type(model[0].auto_model).from_pretrained(sys.argv[2], attn_implementation="eager")

    def forward(ids: Any, mask: Any) -> Any:
        return inner(input_ids=ids, attention_mask=mask).last_hidden_state

    outer = torch.nn.Module()
    outer.inner, outer.forward = inner, forward
    sample = model.tokenizer(["a b c", "a"], padding=True, return_tensors="pt")
    with tempfile.TemporaryDirectory() as scratch:
        file, axes = str(Path(scratch, "model.onnx")), {0: "texts", 1: "tokens"}
        names = {"input_names": ["ids", "mask"], "dynamic_axes": {"ids": axes, "mask": axes}}
        given = sample["input_ids"], sample["attention_mask"]
        torch.onnx.export(outer.eval(), given, file, dynamo=False, **names)
        optimizer = import_module("onnxruntime.transformers.optimizer")
        sizes = inner.config.num_attention_heads, inner.config.hidden_size
        fused = optimizer.optimize_model(file, "bert", *sizes)
        fused.save_model_to_file(file)
        print("ONNX Runtime has fused", fused.get_fused_operator_statistics(), file=sys.stderr)
        if weights == "int8":
            floats = {"DefaultTensorType": import_module("onnx").TensorProto.FLOAT}
            quantize = import_module("onnxruntime.quantization").quantize_dynamic
            quantize(file, file, per_channel=True, extra_options=floats)
        options = runtime.SessionOptions()
        options.intra_op_num_threads = THREADS
        session = runtime.InferenceSession(file, options)

    def embed(texts: list[str]) -> Any:
        order = sorted(range(len(texts)), key=lambda n: len(texts[n]))
        vectors: dict[int, Any] = {}
        for start in range(0, len(texts), BATCH):
            own = order[start : start + BATCH]
            read = model.tokenizer([texts[n] for n in own], padding=True, truncation=True)
            ids, mask = np.array(read["input_ids"]), np.array(read["attention_mask"])
            [hidden] = session.run(None, {"ids": ids, "mask": mask})
            means = np.einsum("tpd,tp->td", hidden, (mask / mask.sum(1)[:, None]).astype("f"))
            vectors.update(zip(own, means, strict=True))
        return np.array([vectors[n] for n in range(len(texts))])

    return embed


def main() -> None:
    name, model_name, weights = sys.argv[1:]
    answers, sys.stdout = sys.stdout, sys.stderr
    import_module("onnxruntime").disable_telemetry_events()
    model = import_module("sentence_transformers").SentenceTransformer(model_name, device="cpu")
    embed = (with_onnx if name == "onnxruntime" else with_torch)(model, weights)
    for line in sys.stdin:
        calls, started = json.loads(line), time.perf_counter()
        vectors = list(map(embed, calls))
        seconds = time.perf_counter() - started
        print(json.dumps([seconds, np.concatenate(vectors).tolist()]), file=answers, flush=True)


if __name__ == "__main__":
    main()
