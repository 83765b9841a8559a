"""The sections in which the table `descriptions` keeps a job's JDL, its files and its split."""

import zlib
from collections.abc import Mapping, Sequence

import msgspec
import sqlalchemy as sa

from dirac_wms.core.campaigns.splitting import Cut
from dirac_wms.core.limits import MB
from dirac_wms.db.database import Transaction, chunks
from dirac_wms.db.tables import descriptions
from dirac_wms.services.jobdb.submission import Stored

# The sections of the table, besides those of `job_metadata`.
JDL, MATCHED_FILES, GROUP_COUNT, FIRST_GROUPS = range(4)
CUT = FIRST_GROUPS  # of a split by events, which has no groups
GROUPS_A_SECTION = 250
MERGE_SEQUENCE = -21
# The versions that `mend` adds go down from here.
_LATER_VERSIONS = -1000
SELECT_SECTION = (
    sa.select(descriptions.c.data)
    .where(descriptions.c.job_id == sa.bindparam("job"), descriptions.c.section == sa.bindparam("section"))
    .order_by(descriptions.c.part)
)

Sections = dict[int, bytes]


def pack(value: object) -> bytes:
    return zlib.compress(msgspec.json.encode(value), 1)


def section_of(version: int) -> int:
    return JDL if version == 1 else _LATER_VERSIONS - version


def pack_jdl(stored: Stored) -> Sections:
    return {section_of(stored.version): pack(stored)}


def pack_groups(groups: Sequence[list[str]], counts: Sequence[int] = ()) -> Sections:
    """A combined campaign has `counts`, by block."""
    parts = enumerate(chunks(groups, GROUPS_A_SECTION), FIRST_GROUPS)
    return pack_count(list(counts) or len(groups)) | {section: pack(some) for section, some in parts}


def pack_count(count: int | list[int]) -> Sections:
    return {GROUP_COUNT: pack(count)}


def has_count(tx: Transaction, root_id: int) -> bool:
    return bool(tx.row(SELECT_SECTION, job=root_id, section=GROUP_COUNT))


def pack_merge_sequence(positions: Sequence[int]) -> Sections:
    return {MERGE_SEQUENCE: pack(positions)}


def pack_own_group(group: Sequence[str]) -> Sections:
    """In a campaign that grows, each subjob's files are under its own id, so no section is rewritten."""
    return {FIRST_GROUPS: pack([group])}


def replace_cut(tx: Transaction, root_id: int, old: Cut, new: Cut) -> bool:
    """False if another server has replaced `old` already. The first is never stored."""
    packed = b"".join(part.data for part in tx.rows(SELECT_SECTION, job=root_id, section=CUT))
    if packed and msgspec.json.decode(zlib.decompress(packed), type=Cut) != old:
        return False
    tx.execute(descriptions.delete().where(descriptions.c.job_id == root_id, descriptions.c.section == CUT))
    save_sections(tx, {root_id: {CUT: pack(new)}})
    return True


def save_sections(tx: Transaction, by_job: Mapping[int, Sections]) -> None:
    rows = [
        {"job_id": job_id, "section": section, "part": part, "data": packed[start : start + MB]}
        for job_id, sections in by_job.items()
        for section, packed in sections.items()
        for part, start in enumerate(range(0, len(packed), MB))
    ]
    # PyMySQL keeps each statement to about 1 MB, or to one row.
    tx.insert(descriptions, rows)
