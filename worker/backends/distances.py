"""T5's relative position biases, which MPNet has too."""

import numpy as np

from paddock.worker.backends.interface import Floats

# From here on, all distances share the last bucket.
_FARTHEST = 128


def bias_table(by_bucket: Floats, context: int) -> Floats:
    """For each head, by a key's position less its query's. Near ones have a bucket each."""
    distances, each_way = np.arange(1 - context, context), len(by_bucket) // 2
    sizes, exact = np.abs(distances), each_way // 2
    # In f32, as in transformers, since some distances lie on an edge.
    share = np.log(np.maximum(sizes, 1).astype(np.float32) / np.float32(exact))
    far = exact + share / np.float32(np.log(_FARTHEST / exact)) * np.float32(each_way - exact)
    buckets = np.where(sizes < exact, sizes, np.minimum(far.astype(int), each_way - 1))
    return np.ascontiguousarray(by_bucket[buckets + each_way * (distances > 0)].T)
