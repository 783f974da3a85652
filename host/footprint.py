"""What a worker holds: its graphs' sizes, and the bounds on all else that its plan counts on."""

from collections.abc import Sequence
from dataclasses import replace

from paddock.affinity import ModelSize, Placement
from paddock.affinity.speed import StepWork
from paddock.contract.engine_config import EngineConfig
from paddock.contract.errors import PaddockError
from paddock.contract.requests import EngineRequest, Generate
from paddock.host.step_work import decode_work
from paddock.models.graph.cache import LEAST_STATES, CacheSpec
from paddock.models.graph.graph import TOKENS_PER_LOGIT_ROW
from paddock.models.graph.measure import measure
from paddock.models.model import Model
from paddock.text.grammars.compiling import WORKER_GRAMMAR_BYTES

_MIB = 1 << 20
PROCESS_BYTES, _TORCH_PROCESS_BYTES = 128 * _MIB, 768 * _MIB
# Unless the operator says otherwise, a cache holds at least this many tokens...
_LEAST_USEFUL_CONTEXT = 1024
# ...and at most this many full contexts.
_PLENTY_OF_CONTEXTS = 16
# Speed is estimated for streams of this length: a prompt and an answer of a page each.
_TYPICAL_CONTEXT = 512
# A longer context needs so large a cache that the tables of its ropes no longer matter.
_LONGEST_LIKELY_CONTEXT = 1 << 18
# A step's tokens: enough for the kernels to reach their peak. More only makes streams wait.
_LEAST_BUDGET, _BUDGET_PER_THREAD, _MOST_BUDGET = 256, 64, 2048
# A compute thread's stack, its carried sums and attention's partial results; and for each token of
# the vocabulary, its sampler's scratch.
_THREAD_BYTES, _SAMPLER_BYTES = 4 * _MIB, 32
# llguidance's tries, for each token of the vocabulary. They take 450 once they are built.
_TRIE_BYTES = 800
# What the allocator cannot give back, and what grammars gain between two looks at the heap.
_GRAMMAR_SLACK = 64 * _MIB

# A worker is sent no more while its requests hold this much, beyond what fills its cache.
# More urgent ones may go on to the second figure.
REQUEST_BYTES, URGENT_REQUEST_BYTES = 48 * _MIB, 64 * _MIB
# A known token is a Python integer in a list, and has a share of a block's name.
TOKEN_BYTES = 64
# A cached page's name, in the worker's tables and the router's.
_PAGE_BYTES = 512
_SEQUENCE_BYTES, _SEEN_BYTES, _BIAS_BYTES, _STOP_BYTES, _INSERT_BYTES = 32 << 10, 48, 96, 96, 256
# A score of the prompt and each alternative in it: as kept, in the step's report, and on the wire.
_SCORE_BYTES, _ALTERNATIVE_BYTES, _MOST_ALTERNATIVES = 256, 40, 20
# A request's embeddings, or its images; as much again may come from URLs.
_CONTENT_BYTES = 32 * _MIB
# While a message arrives, it is in gRPC's buffers, whole, parsed, and in the engine.
_COPIES = 4
# A worker is sent this much of an adapter for each step. Each team has its own huge pages of one.
ADAPTER_PART_BYTES, _ADAPTER_SLACK = 16 * _MIB, 8 * _MIB


def token_budget(config: EngineConfig, threads: int) -> int:
    usual = min(_MOST_BUDGET, max(_LEAST_BUDGET, _BUDGET_PER_THREAD * threads))
    return config.max_num_batched_tokens or (_MOST_BUDGET if config.device == "cuda" else usual)


class Footprint:
    """Of a served model, and of its draft model if there is one."""

    def __init__(self, models: Sequence[Model], config: EngineConfig) -> None:
        self._served = served = models[0]
        if config.max_model_len > served.context_length:
            raise PaddockError(
                f"--max-model-len {config.max_model_len} is more than the model's context of "
                f"{served.context_length} tokens"
            )
        if config.weights == "auto":
            config = replace(config, weights=served.stored_format)
        if is_bidirectional := served.graph.is_bidirectional:
            config = replace(config, enable_prefix_caching=False)
        self.config, self.context = config, config.max_model_len or served.context_length
        formats = [config.weights, *(config.draft_weights(one.stored_format) for one in models[1:])]
        graphs = [
            one.graph_in(self._held_as(form), config.draft_head and len(models) == 1)
            for one, form in zip(models, formats, strict=True)
        ]
        self._graph, self.sizes = graphs[0], list(map(measure, graphs))
        # What cannot be cut into chunks.
        self._at_once = self.context if is_bidirectional else self._graph.picture_tokens
        self.specs = [CacheSpec.of(one, config.kv_format, config.block_size) for one in graphs]
        # The encoder's results are kept for as many tokens as the cache holds.
        rows = self._image_row_bytes * config.block_size
        self.block_bytes = max(1, rows + sum(spec.block_bytes for spec in self.specs))

    @property
    def _image_row_bytes(self) -> int:
        encoder = self._graph.encoder
        return 4 * sum(node.width for node in encoder.connector.results) if encoder else 0

    def _budget(self, threads: int) -> int:
        return max(token_budget(self.config, threads), self._at_once)

    def kv_bytes(self, tokens: int, threads: int = _MOST_BUDGET) -> int:
        """For one sequence."""
        return self.block_bytes * self.specs[0].blocks_for(tokens, self._budget(threads))

    def config_for(self, placement: Placement) -> EngineConfig:
        blocks, budget = (
            placement.kv_bytes // self.block_bytes,
            self._budget(placement.threads),
        )
        return replace(self.config, blocks=blocks, max_num_batched_tokens=budget)

    def capacity(self, placement: Placement) -> int:
        """The longest sequence that its cache holds, up to the context."""
        config = self.config_for(placement)
        return self.specs[0].longest(config.blocks, config.max_num_batched_tokens, self.context)

    def size(self) -> ModelSize:
        config, served = self.config, self._served
        likely = min(self.context, _LONGEST_LIKELY_CONTEXT)
        per_token = sum(
            sizes.per_token + sizes.per_logit_row // TOKENS_PER_LOGIT_ROW for sizes in self.sizes
        )
        least, most = (self._budget(threads) for threads in (1, _MOST_BUDGET))
        growth = sum(sizes.working(most, 0) - sizes.working(least, 0) for sizes in self.sizes)
        # Windows let a block stand for more tokens than its own.
        tokens = -(-self.context * self.block_bytes // self.kv_bytes(self.context, 1))
        # A token may be held by a request that was sent for it, and by one that has generated it.
        upkeep = tokens * (2 * TOKEN_BYTES + _SEEN_BYTES)
        upkeep += _PAGE_BYTES * sum(len(spec.windows) for spec in self.specs)
        return ModelSize(
            weights=sum(sizes.weights for sizes in self.sizes),
            kv_minimum=self.kv_bytes(config.max_model_len or min(likely, _LEAST_USEFUL_CONTEXT)),
            kv_one_context=self.kv_bytes(self.context),
            kv_plenty=self.kv_bytes(served.context_length) * _PLENTY_OF_CONTEXTS,
            overhead=(_TORCH_PROCESS_BYTES if config.uses_torch else PROCESS_BYTES)
            + sum(sizes.working(least, likely) for sizes in self.sizes)
            + self._adapters()
            + self._entries_in_transit()
            + sum(4 * LEAST_STATES * spec.state_floats for spec in self.specs),
            per_thread=_THREAD_BYTES + _SAMPLER_BYTES * served.config.vocab_size,
            step_per_thread=_BUDGET_PER_THREAD * per_token,
            step_included=least * per_token,
            step_most=least * per_token + growth,
            step_copied=sum(sizes.per_token_and_team for sizes in self.sizes) / per_token,
            requests=self._requests(likely) + self._grammars() + self._images(likely),
            kv_upkeep=-(-upkeep * _MIB // self.block_bytes),
            work=self.work(self.typical_context) if served.generates else None,
            uses_torch=config.uses_torch,
        )

    @property
    def typical_context(self) -> int:
        return min(self.context, _TYPICAL_CONTEXT)

    def work(self, context: int) -> StepWork:
        """Of the served model, when each stream has so many tokens."""
        held = self.kv_bytes(context, 1)
        return decode_work(self._graph, self.specs[0], self.config, context, held)

    def _held_as(self, weights: str) -> str:
        """PyTorch computes on floats, whatever the weights were rounded to."""
        if self.config.device == "cuda":
            return "f32" if weights == "f32" else "bf16"
        return "f32" if self.config.uses_torch else weights

    def _requests(self, context: int) -> int:
        """The last to be sent may be of any size."""
        embeddings = min(_CONTENT_BYTES, 4 * self._served.config.hidden_size * context)
        contents = 2 * _CONTENT_BYTES if self._served.graph.encoder else embeddings
        scores = context * (_SCORE_BYTES + _ALTERNATIVE_BYTES * _MOST_ALTERNATIVES)
        return URGENT_REQUEST_BYTES + TOKEN_BYTES * context + max(_COPIES * contents, scores)

    def _adapters(self) -> int:
        config = self.config
        each = config.adapter_size * (4 if config.adapter_format == "f32" else 2) + _ADAPTER_SLACK
        return config.adapter_size and config.max_loras * each + _COPIES * ADAPTER_PART_BYTES

    def _entries_in_transit(self) -> int:
        """Those being read in, twice if from another host; and one being saved, or handed on."""
        spec = self.specs[0]
        held = (2 * spec.most_readers + 1) * spec.page_bytes + 3 * 4 * spec.state_floats
        return held if self.config.can_copy_blocks else 0

    def _grammars(self) -> int:
        tries = _TRIE_BYTES * self._served.config.vocab_size
        return WORKER_GRAMMAR_BYTES + _GRAMMAR_SLACK + tries if self._served.generates else 0

    def _images(self, context: int) -> int:
        """One is decoded at a time. One prompt's rows may be held beyond the encoder's cache."""
        if (encoder := self._served.graph.encoder) is None:
            return 0
        from paddock.models.images.cutting import bytes_of_tiles, bytes_to_cut

        tiles = bytes_of_tiles(encoder.tower.rows * encoder.patch_size**2)
        tiles += 3 * 4 * encoder.tower.rows * sum(node.width for node in encoder.tower.inputs)
        rows = self._image_row_bytes * context
        return bytes_to_cut(self.config.max_image_megapixels * 10**6) + tiles + rows


def bytes_on_link(request: EngineRequest) -> int:
    """Roughly, and apart from its contents."""
    size = 4 * (len(request.prompt) + len(request.output)) + _INSERT_BYTES * len(request.inserts)
    if isinstance(task := request.task, Generate):
        size += len(task.grammar) + 4 * len(task.stop_tokens) + 8 * len(task.biases)
    return size + len(request.cache_salt)


def bytes_in_worker(request: EngineRequest) -> int:
    """What a worker holds for a request, apart from its contents and its grammar's matcher."""
    prompt = len(request.prompt)
    held = _SEQUENCE_BYTES + bytes_on_link(request) + TOKEN_BYTES * (prompt + len(request.output))
    if isinstance(task := request.task, Generate):
        held += _BIAS_BYTES * len(task.biases) + _STOP_BYTES * len(task.stop_tokens)
        if task.sampling.repetition_penalty != 1:
            held += _SEEN_BYTES * prompt
        if task.prompt_logprobs is not None:
            held += prompt * (_SCORE_BYTES + _ALTERNATIVE_BYTES * task.prompt_logprobs)
    return held
