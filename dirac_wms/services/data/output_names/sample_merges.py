"""The final merges of a sample's parts share their output names, which stand for the whole sample.

The newest part that isn't killed writes them, in place of whatever the others wrote.
"""

from collections.abc import Iterable
from typing import NamedTuple

from dirac_wms.core.states import State
from dirac_wms.db.database import Transaction
from dirac_wms.services.data.output_names.naming import Producer
from dirac_wms.services.data.output_names.producers import load_producers, with_remakes
from dirac_wms.services.jobdb import samples


class OtherMerges(NamedTuple):
    job_ids: frozenset[int] = frozenset()  # with their remakes
    writer: int = 0  # the later part that writes instead of this one, if there is one


def merges_of_parts(tx: Transaction, parts: Iterable[int]) -> list[int]:
    """Their final merges that have OutputData, and the remakes of those."""
    return with_remakes(tx, [each.merge_id for each in load_producers(tx, parts).values() if each.merge_id])


def other_merges(tx: Transaction, producer: Producer, job_id: int, sample_id: int = 0) -> OtherMerges:
    """None unless this job is a final merge. A part that isn't registered yet gives `sample_id`."""
    if job_id != producer.merge_id:
        return OtherMerges()
    others = [part for part in samples.parts_of(tx, sample_id or producer.job_id) if part != producer.job_id]
    states = samples.live_states(tx, others)
    later = (part for part in others if part > producer.job_id and states.get(part) != State.KILLED)
    return OtherMerges(frozenset(merges_of_parts(tx, others)), max(later, default=0))
