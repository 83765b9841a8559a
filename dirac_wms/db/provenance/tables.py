"""The Provenance DB's tables. A change here, or to a table that is mirrored, needs a migration here too."""

import sqlalchemy as sa

from dirac_wms.db import tables as live
from dirac_wms.db.schema import column, key, optional
from dirac_wms.db.tables import server_tables
from dirac_wms.db.types import ID, NAME, REAL, TABLE_OPTIONS, WORD

metadata = sa.MetaData()


def table(name: str, *parts: sa.schema.SchemaItem) -> sa.Table:
    return sa.Table(name, metadata, *parts, **TABLE_OPTIONS)


def _mirror(source: sa.Table, keys: tuple[str, ...] = (), *indexes: sa.Index) -> sa.Table:
    """The Job DB's name and columns, so that one query reads either database."""
    columns = (sa.Column(c.name, c.type, nullable=c.nullable, autoincrement=False) for c in source.c)
    primary = sa.PrimaryKeyConstraint(*keys or (c.name for c in source.primary_key))
    return table(source.name, *columns, primary, *indexes)


MIRRORED = (
    # `recorded` is the last batch that accounting was given. Archivers lock it to run one at a time.
    _mirror(live.counters),
    _mirror(
        live.jobs,
        (),
        sa.Index("jobs_by_parent", "parent_id", "id"),
        sa.Index("jobs_by_owner", "parent_id", "owner", "id"),
        sa.Index("jobs_by_group", "listed_group", "id"),
    ),
    _mirror(live.history, ("job_id", "id"), sa.Index("history_by_id", "id")),
    _mirror(live.attempts),  # without their secrets
    _mirror(live.pilots),  # those that the attempts name, as they were then, without their tokens' hashes
    _mirror(live.results),
    _mirror(live.files),  # only sizes and checksums outlast their expiry
    _mirror(live.descriptions),
    _mirror(live.progress),
    _mirror(live.causes),
    _mirror(live.lineage, (), sa.Index("lineage_by_name", "name")),
)

installation = _mirror(server_tables.installation)

# A parent with its subjobs, or a lone job, and what is left of its sandboxes.
families = table(
    "families",
    key("job_id", ID),
    column("ended_at", REAL),
    column("sandboxes", WORD),
    column("position", ID),  # how many of its jobs have lost their output
    optional("due_at", REAL),  # of the next step; 0 if its owner wants the sandboxes gone
    sa.Index("families_by_end", "sandboxes", "ended_at"),
    sa.Index("families_by_due", "due_at"),
)

# The jobs whose output has been deleted.
expiries = table("expiries", key("job_id", ID))

# The output and logs that each family still has.
kept_output = table(
    "kept_output",
    key("job_id", ID),
    column("owner", NAME),
    column("size", ID),
    sa.Index("kept_output_by_size", "owner", "size"),
)

# Those of each owner that lie outside the sandbox store: in `files` itself, or at a site.
kept_usage = table("kept_usage", key("owner", NAME), column("files", ID), column("size", ID))
