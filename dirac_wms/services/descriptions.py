"""Each submission's JDL and inputs, stored once and kept parsed while it is in use."""

import zlib
from dataclasses import dataclass

import msgspec
import sqlalchemy as sa

from dirac_wms import jdl
from dirac_wms.core.limits import JDL_BYTES, MB
from dirac_wms.db.database import Transaction
from dirac_wms.db.tables import descriptions
from dirac_wms.services.cache import Cache
from dirac_wms.services.ledger import JobDb

_SELECT = (
    sa.select(descriptions.c.data)
    .where(descriptions.c.job_id == sa.bindparam("job"))
    .order_by(descriptions.c.part)
)
# What a parsed description costs beyond its text, in bytes of text.
_OVERHEAD = 8000


class Stored(msgspec.Struct, frozen=True):
    text: str
    dialect: str
    file_name: str
    inputs: dict[str, str]

    def pack(self) -> bytes:
        return zlib.compress(msgspec.json.encode(self), 1)


@dataclass(frozen=True, slots=True)
class Submission:
    stored: Stored
    description: jdl.Description


def save_description(tx: Transaction, job_id: int, packed: bytes) -> None:
    for part, start in enumerate(range(0, len(packed), MB)):
        tx.insert(descriptions, [(job_id, part, packed[start : start + MB])])


class Descriptions:
    def __init__(self, db: JobDb) -> None:
        self._db = db
        self._cache: Cache[int, Submission] = Cache(2 * JDL_BYTES)

    def get(self, root_id: int) -> Submission:
        """Parsing can take seconds, so call this outside any transaction."""
        if submission := self._cache.get(root_id):
            return submission
        parts = self._db.read(lambda tx: tx.rows(_SELECT, job=root_id))
        stored = msgspec.json.decode(zlib.decompress(b"".join(part.data for part in parts)), type=Stored)
        return self.remember(
            root_id, Submission(stored, jdl.parse(stored.text, stored.file_name, stored.dialect))
        )

    def remember(self, root_id: int, submission: Submission) -> Submission:
        weight = len(submission.stored.text) + 20 * len(submission.stored.inputs) + _OVERHEAD
        return self._cache.put(root_id, submission, weight)
