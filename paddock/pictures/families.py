"""The families of vision models. Each has a tiler here, and an encoder in worker/models/vision."""

from collections.abc import Callable

from paddock.checkpoint import Checkpoint
from paddock.checkpoint.held import AnyPath
from paddock.checkpoint.shape import VisionShape
from paddock.pictures.idefics3 import Idefics3Tiler
from paddock.pictures.tiling import Tiler

# By VisionShape.family.
_TILERS: dict[str, Callable[[AnyPath, VisionShape], Tiler]] = {"idefics3": Idefics3Tiler}


def find_tiler(checkpoint: Checkpoint) -> Tiler | None:
    """None for a model that cannot see."""
    shape = checkpoint.config.vision
    return _TILERS[shape.family](checkpoint.folder, shape) if shape else None
