"""Generates the Python stubs: generate_stubs.py OUTPUT_FOLDER"""

import os
import re
import sys
import tempfile
from pathlib import Path

from grpc_tools import protoc

SOURCES = Path(__file__).resolve().parent


def generate(output: Path) -> None:
    """Writes stubs that import as `paddock.proto`, and leaves the descriptors' own names alone."""
    output.mkdir(parents=True, exist_ok=True)
    # The last two kinds are plugins, which lie beside a Python that was not activated.
    os.environ["PATH"] += os.pathsep + str(Path(sys.executable).parent)
    with tempfile.TemporaryDirectory() as scratch:
        flags = [
            f"--{kind}_out={scratch}" for kind in ("python", "grpc_python", "mypy", "mypy_grpc")
        ]
        if protoc.main(["protoc", f"-I{SOURCES}", *flags, *map(str, SOURCES.rglob("*.proto"))]):
            sys.exit("protoc failed")
        for stub in Path(scratch).rglob("*.py*"):
            python_names = r"paddock\.(worker\.)?v1(?=( import |\.)\w+_pb2\b)"
            (output / stub.name).write_text(re.sub(python_names, "paddock.proto", stub.read_text()))


if __name__ == "__main__":
    generate(Path(sys.argv[1]))
