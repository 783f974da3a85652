"""The manual's table of models says what the registry has."""

import re
from pathlib import Path

from paddock.models.families import ALIASES, FAMILIES, WRAPPERS, family_of

MANUAL = (Path(__file__).parents[2] / "docs/models.md").read_text()
TABLE = MANUAL.partition("## Supported models\n\n")[2].partition("\n\n")[0].splitlines()[2:]
ROWS = [
    (model_type, *cells[3:])
    for cells in ([cell.strip() for cell in line.split("|")[1:-1]] for line in TABLE)
    for model_type in re.findall(r"`([\w-]+)`", cells[1])
]


def test_it_has_each_model_type_once():
    assert sorted(row[0] for row in ROWS) == sorted([*FAMILIES, *ALIASES, *WRAPPERS])


def test_it_says_which_read_gguf_and_images_and_with_what_weights_they_ran():
    for model_type, gguf, images, weights in ROWS:
        assert weights.startswith(("trained weights", "random weights"))
        if model_type in FAMILIES:
            family = family_of(model_type)
            assert (gguf == "yes") == (family.gguf is not None), model_type
            assert (images == "yes") == bool(family.outer_tensors), model_type
