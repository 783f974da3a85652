"""What a host knows of one controller, and what it has told it, while their stream lasts."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, cast

from paddock.contract.supervision import Command, WorkerReport
from paddock.host.agent import Agent, Attachment
from paddock.host.joining.dialer import Dialer
from paddock.host.joining.messages import encode_report
from paddock.host.joining.terms import key_of
from paddock.proto import join_pb2 as join


class Session:
    def __init__(self, instance: str, dialer: Dialer, on_report: Callable[[], None]) -> None:
        self.instance, self.has_terms = instance, False
        self.outbox = asyncio.Queue[join.JoinRequest]()
        self.versions: list[tuple[bytes, join.Version]] = []  # each with its workload's key
        self.changes: Sequence[join.Change] = ()
        self._dialer, self._on_report = dialer, on_report
        self._relayed: list[join.Change] | None = None
        # By the versions' ids.
        self._attachments: dict[int, Attachment] = {}
        self._told: dict[int, join.Progress] = {}
        self._released: dict[int, int] = {}

    def take_terms(self, terms: join.Terms) -> None:
        self.versions = [(key_of(version.work), version) for version in terms.versions]
        self.changes, self.has_terms = terms.changes.changes, True

    def take_command(self, version: int, sent: join.Command) -> None:
        self._dialer.renew(sent.authorities)
        if sent.kind == "release":
            self._released[version] = sent.slot
        elif attachment := self._attachments.get(version):
            attachment.command(Command(sent.slot, sent.pid, cast(Any, sent.kind), sent.text))

    def key_of(self, version: int) -> bytes:
        return next((key for key, one in self.versions if one.id == version), b"")

    def is_new_attempt(self, version: join.Version) -> bool:
        return version.id not in self._told or self._told[version.id].attempt != version.attempt

    def has(self, agent: Agent) -> bool:
        return any(one.agent is agent for one in self._attachments.values())

    def holds(self, agent: Agent, slot: int) -> bool:
        """Whether it has yet to release that worker."""
        versions = (version for version, one in self._attachments.items() if one.agent is agent)
        return any(self._released.get(version) != slot for version in versions)

    def relay(self, changes: list[join.Change]) -> None:
        if changes != self._relayed:
            self._relayed = changes
            self.outbox.put_nowait(join.JoinRequest(changes=join.Changes(changes=changes)))

    def tell(self, hosted: Mapping[bytes, tuple[Agent | None, join.Progress]]) -> None:
        """Attaches it to the agents that it wants, and reports what is new."""
        agents = {one.id: hosted[key][0] for key, one in self.versions if one.state != "resting"}
        for number, attachment in list(self._attachments.items()):
            if attachment.agent is not agents.get(number):
                self._detach(number)
        told, self._told = self._told, {}
        for key, version in self.versions:
            if (agent := agents.get(version.id)) and version.id not in self._attachments:
                report = partial(self._report, version.id)
                self._attachments[version.id] = Attachment(agent, self._dialer.dial, report)
            progress = self._told[version.id] = join.Progress(attempt=version.attempt)
            progress.MergeFrom(hosted[key][1])
            if progress != told.get(version.id):
                self.outbox.put_nowait(join.JoinRequest(version=version.id, progress=progress))
        if not any(one.state == "waiting" for one in self._told.values()):
            self._released.clear()

    def close(self) -> None:
        for version in list(self._attachments):
            self._detach(version)

    def _detach(self, version: int) -> None:
        attachment = self._attachments.pop(version)
        for supervisor in attachment.agent.supervisors:
            self._report(version, attachment, supervisor.report._replace(state="retired"))
        attachment.agent.detach(attachment)

    def _report(self, version: int, _: Attachment, report: WorkerReport) -> None:
        self.outbox.put_nowait(join.JoinRequest(version=version, report=encode_report(report)))
        self._on_report()
