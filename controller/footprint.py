"""What the controller holds, which its own host's plan must leave room for."""

from paddock.controller.settings import ServiceSettings
from paddock.host.fitting import Reserve
from paddock.limits.capped import CHILD_BYTES

_MIB = 1 << 20
# Its own, and for each token of the vocabulary, its tokenizer's.
_PROCESS_BYTES, _TOKENIZER_BYTES = 96 * _MIB, 1200
_IDLE_CHILDREN = 4
# For requests. A worker's share holds about 1,100 short chats.
_REQUEST_MEMORY, _REQUEST_MEMORY_A_WORKER, _MOST_REQUEST_MEMORY = 128 * _MIB, 64 * _MIB, 1024 * _MIB


def request_memory(settings: ServiceSettings, workers: int) -> int:
    usual = _REQUEST_MEMORY + _REQUEST_MEMORY_A_WORKER * max(1, workers)
    return settings.request_memory or min(usual, _MOST_REQUEST_MEMORY)


def reserve_for(settings: ServiceSettings, vocab_size: int) -> Reserve:
    common = _PROCESS_BYTES + _IDLE_CHILDREN * CHILD_BYTES + settings.response_store_size
    common += settings.request_memory or _REQUEST_MEMORY
    per_worker = 0 if settings.request_memory else _REQUEST_MEMORY_A_WORKER
    return Reserve(common + _TOKENIZER_BYTES * vocab_size, per_worker, common)
