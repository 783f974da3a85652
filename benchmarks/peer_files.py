"""Where install-peers leaves the peers, and the files that their own tools make of a model."""

import os
import subprocess
from collections.abc import Callable
from pathlib import Path

from paddock.models.files.hub.locate import locate

PEERS = Path(os.environ.get("PEERS", "~/.cache/serving-peers")).expanduser()
CORES = len(os.sched_getaffinity(0))
# The types that most published files have.
TYPES = ["Q8_0", "Q6_K", "Q5_K_M", "Q4_K_M", "IQ4_XS", "Q3_K_M", "Q2_K"]
_NO_TELEMETRY = {"CI": "true", "HF_HUB_DISABLE_TELEMETRY": "1"}
# The converter knows a tokenizer by a hash, and so none that was made for a random model.
CONVERT_ANY_TOKENIZER = """
import convert_hf_to_gguf, conversion.base
conversion.base.TextModel.get_vocab_base_pre = lambda *_: "smollm"
convert_hf_to_gguf.main()
"""


def models_folder(model: str) -> Path:
    return PEERS / "models" / model.rpartition("/")[2]


def run_tool(*command: str | Path, cwd: Path | None = None) -> None:
    env = os.environ | _NO_TELEMETRY
    done = subprocess.run(
        command, cwd=cwd, env=env, capture_output=True, text=True, errors="replace"
    )
    if done.returncode:
        raise SystemExit(f"{command[0]} failed:\n{done.stderr[-2000:]}")


def made(file: Path, make: Callable[[Path], object]) -> Path:
    """Makes a file unless it is there. An interrupted run leaves none under that name."""
    if not file.exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        make(unfinished := file.with_name(f"unfinished-{os.getpid()}-{file.name}"))
        unfinished.rename(file)
    return file


def convert(source: Path, file: Path, *flags: str, is_random: bool = False) -> None:
    program = ["-c", CONVERT_ANY_TOKENIZER] if is_random else ["convert_hf_to_gguf.py"]
    python = PEERS / "venv/bin/python"
    run_tool(python, *program, source, "--outfile", file, *flags, cwd=PEERS / "llama.cpp")


def quantized(whole: Path, kind: str) -> Path:
    tool = PEERS / "bin/llama-quantize"
    file = whole.with_name(f"{kind.lower()}.gguf")
    return made(file, lambda new: run_tool(tool, whole, new, kind, str(CORES)))


def gguf_of(model: str, kind: str) -> Path:
    """`kind` is BF16, or a type that llama-quantize knows."""
    whole = models_folder(model) / "bf16.gguf"
    return quantized(
        made(whole, lambda new: convert(locate(model), new, "--outtype", "bf16")), kind
    )


def openvino_of(model: str, form: str) -> Path:
    export: list[str | Path] = [PEERS / "venv/bin/optimum-cli", "export", "openvino"]
    flags = ["--task", "text-generation-with-past", "--weight-format", form]
    flags += ["--group-size", "64"] if form == "int4" else []
    folder = models_folder(model) / f"openvino-{form}"
    return made(folder, lambda new: run_tool(*export, "-m", locate(model), *flags, new))
