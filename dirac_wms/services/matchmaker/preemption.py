"""Evicts the running jobs for which PREEMPT is true."""

from collections.abc import Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary

from dirac_wms.core.states import State
from dirac_wms.services.common.settings import ServerSettings
from dirac_wms.services.jobdb.attempts import evict_attempt, is_open, note_size
from dirac_wms.services.jobdb.jobs import Job
from dirac_wms.services.jobdb.ledger import Ledger, Source
from dirac_wms.services.jobdb.queues import GridQueues
from dirac_wms.services.jobdb.second_attempts import state_of
from dirac_wms.services.matching.expressions import Moment
from dirac_wms.services.matching.filter import Filter
from dirac_wms.services.matching.rules import Rule
from dirac_wms.services.matchmaker.calls import Call
from dirac_wms.wire.messages import Usage


class Preemption:
    """It serves the Match Maker's one thread."""

    def __init__(self, queues: GridQueues, match: Filter, settings: ServerSettings) -> None:
        self._queues = queues
        self._match = match
        self._settings = settings
        self._doomed: WeakKeyDictionary[Call, list[tuple[Usage, Rule]]] = WeakKeyDictionary()

    def applies(self, call: Call) -> bool:
        return call.resource is not None and self._match.rules.preempts_on(call.resource)

    def jobs_to_lock(self, ledger: Ledger, call: Call, held: Sequence[Any]) -> list[int]:
        """Those that `apply` is to evict. `held` are the pilot's rows of OPEN_ATTEMPTS."""
        resource, rules, doomed = call.resource, self._match.rules, []
        if resource is None or call.leaving or not call.request.get("usage"):
            return []
        queue_ids = {(row.job_id, row.number): row.queue_id for row in held}
        queues = self._queues.load(ledger.tx, queue_ids.values())
        moment = Moment(ledger.tx.now, call.request.get("seconds_left", resource.total.seconds))
        for usage in call.request["usage"]:
            if queue := queues.get(queue_ids.pop((usage["job"], usage["attempt"]), 0)):
                policy = rules.policy(resource, queue.group)
                is_sorted = queue.needs.policy_names >= rules.names_needed(policy)
                if (
                    policy.preempts
                    and is_sorted
                    and (
                        rule := self._match.evaluator.preempting_rule(queue, resource, policy, moment, usage)
                    )
                ):
                    doomed.append((usage, rule))
        if doomed:
            self._doomed[call] = doomed
        return [usage["job"] for usage, _ in doomed]

    def apply(self, ledger: Ledger, call: Call, locked: Mapping[int, Job]) -> None:
        for usage, rule in self._doomed.pop(call, ()):
            job, number = locked.get(usage["job"]), usage["attempt"]
            if job and is_open(job, number) and state_of(job, number) in (State.RUNNING, State.SUSPENDED):
                note_size(job, usage["memory_mb"])
                message = f"Evicted by {rule.label}: {rule.condition.text[:300]}"
                evict_attempt(ledger, job, number, message, Source.MATCH_MAKER, self._settings)
