"""Puts a small random model of each family through llama.cpp's converter, and reads the result."""

import argparse
import importlib
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from peer_files import CONVERT_ANY_TOKENIZER, PEERS

from paddock.models.files.hub.locate import locate

# The converter wants a real tokenizer.
TOKENIZER, VOCAB_SIZE = "HuggingFaceTB/SmolLM2-360M-Instruct", 49152


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", type=Path, default=PEERS / "venv/bin/python")
    arguments = parser.parse_args()
    sys.path.append(str(Path(__file__).parents[1] / "tests/support"))
    engines, files = map(importlib.import_module, ("engines", "gguf_files"))
    tokens = np.random.default_rng(0).integers(VOCAB_SIZE, size=200).tolist()

    def scores(model: Path) -> list[float]:
        engine = engines.make_engine(locate(str(model)), weights="f32", kv_cache_dtype="f32")
        return list(engines.prompt_logprobs(engine, tokens))

    print("| family | largest difference of a log-probability |\n| --- | --- |")
    for family, (architecture, changes) in files.GGUF_FAMILIES.items():
        with tempfile.TemporaryDirectory() as scratch:
            folder, file = Path(scratch, "original"), Path(scratch, "model.gguf")
            model = files.random_model(family, **files.SHAPE | changes, vocab_size=VOCAB_SIZE)
            model.save_pretrained(folder)
            shutil.copy(locate(TOKENIZER) / "tokenizer.json", folder)
            command = [
                arguments.python.absolute(),
                "-c",
                CONVERT_ANY_TOKENIZER,
                folder,
                "--outfile",
                file,
            ]
            flags = ["--outtype", "f32", *["--no-mtp"] * architecture.startswith("qwen35")]
            source = PEERS / "llama.cpp"
            subprocess.run([*command, *flags], cwd=source, check=True, capture_output=True)
            difference = np.abs(np.subtract(scores(file), scores(folder))).max()
            print(f"| {family} | {difference:.1e} |", flush=True)


if __name__ == "__main__":
    main()
