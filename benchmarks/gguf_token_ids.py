"""Checks that Paddock and llama.cpp split a text into the same tokens, by one GGUF file."""

import argparse
import json
import subprocess
from pathlib import Path

from peer_files import PEERS

from paddock.models.files.hub.locate import locate
from paddock.text.tokenizer import Tokenizer

# What prose has too little of.
AWKWARD = "<|im_start|>user\n  x =\t[1,22,333]  \n\n\nI'LL naïve 日本語 \N{LLAMA} ١٢٣ ½<|im_end|>"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("text", type=Path)
    arguments = parser.parse_args()
    file, text = arguments.file, arguments.text.read_text() + AWKWARD
    command: list[str | Path] = [PEERS / "bin/llama-tokenize", "-m", file, "--ids", "--stdin"]
    printed = subprocess.run(
        [*command, "--no-escape"], input=text.encode(), check=True, capture_output=True
    )
    theirs = json.loads(printed.stdout.splitlines()[-1])
    is_same = Tokenizer(locate(str(file))).encode(text) == theirs
    print(f"The {len(theirs)} token ids {'are the same' if is_same else 'DIFFER'}.")


if __name__ == "__main__":
    main()
