"""One sequence, as the router sees it."""

import time
from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from paddock.contract.errors import RequestError
from paddock.contract.outputs import RequestOutput
from paddock.contract.requests import Content, EngineRequest, Generate, Vocabulary
from paddock.controller.routing.timeline import Timeline
from paddock.controller.security.accounts import ANYONE
from paddock.models.adapters.adapter import Adapter

if TYPE_CHECKING:
    from paddock.controller.routing.worker import Worker


class Group:
    """The jobs of one request. If one fails, they all do."""

    has_started = False


class Job(ABC):
    """`request` stays as it was made, and shares its prompt with the other jobs of its request."""

    is_finished = False
    fail: Callable[[RequestError], None]  # its owner sets this

    def __init__(self, request: EngineRequest, hashes: list[bytes]) -> None:
        self.request, self.id, self.attempt = request, request.id, 0
        self.prompt_length, self.output = len(request.prompt), array("I")
        self.max_tokens = request.task.max_tokens if isinstance(request.task, Generate) else 0
        self.cached_tokens: int | None = None
        self.hashes = hashes  # of the prompt's full blocks
        self.vocabulary: Vocabulary | None = None  # if it has a grammar, or a budget for thinking
        self.adapter: Adapter | None = None
        self.contents: Sequence[Content] = ()  # that its inserts name
        # By each image's digest and namespace: encoding it takes as long as so many tokens.
        self.encoder_costs: Mapping[bytes, int] = {}
        self.account = ANYONE
        # Among its own key's jobs; and as its worker is told, which the router decides.
        self.priority = self.urgency = request.priority
        # The router gives it both.
        self.group: Group | None = None
        self.rank = request.priority, 0, 0
        self.arrived = time.monotonic()
        self.timeline = Timeline(self.arrived)
        self.has_started = False
        self.last_token_at = 0.0
        self.worker: Worker | None = None
        self.instruction_set = ""  # of its last worker
        self.donor: Worker | None = None  # that it has left, and whose cache still has its blocks
        # The full worker that it is waiting for, and when its patience ends.
        self.awaited: Worker | None = None
        self.patient_until: float | None = None
        # Workers lost since it last gained a token: in company, and alone.
        self.losses = self.losses_alone = 0
        self.length_at_last_loss = 0

    @property
    def length(self) -> int:
        return self.prompt_length + len(self.output)

    @property
    def scores_prompt(self) -> bool:
        return isinstance(task := self.request.task, Generate) and task.prompt_logprobs is not None

    def heirs(self, serving: list["Worker"]) -> list["Worker"]:
        """Only the instruction set that began an answer goes on with it exactly."""
        alike = [one for one in serving if one.instruction_set == self.instruction_set]
        return alike if self.output and alike else serving

    def leave_donor(self) -> None:
        if self.donor:
            self.donor.donees.remove(self)
            self.donor = None

    def engine_request(self) -> EngineRequest:
        """What a worker is sent, to start it or to go on with it."""
        task, donor = self.request.task, self.donor
        is_near = donor and self.worker and donor.host is self.worker.host
        if (
            isinstance(task, Generate)
            and task.prompt_logprobs is not None
            and not self.scores_prompt
        ):
            task = replace(task, prompt_logprobs=None)
        return replace(
            self.request,
            task=task,
            attempt=self.attempt,
            output=self.output[:],
            priority=self.urgency,
            donor=donor.cache_address if donor and is_near else "",
            donor_ticket=donor.ticket if donor and not is_near else "",
        )

    @abstractmethod
    def accept(self, output: RequestOutput) -> bool:
        """Returns whether it wants more."""
