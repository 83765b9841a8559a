"""Pilots' start-up files and logs."""

from dirac_wms.api.operations.arguments import Id, Name
from dirac_wms.api.operations.table import AGENTS, Context, Effect, Table
from dirac_wms.services.pilots.pilot_files import Listing, SetRecord
from dirac_wms.services.pilots.pilot_logs import LogRecord
from dirac_wms.wire.messages import Attribute
from dirac_wms.wire.startup import PilotSets

table = Table()


@table.add(AGENTS, Effect.CHANGES)
def put_pilot_file(c: Context, data: bytes) -> str:
    """Stores a file that anyone may then fetch, and returns its SHA-256."""
    return c.wms.pilot_files.put(data)


@table.add(AGENTS, Effect.CHANGES)
def publish_pilot_files(
    c: Context,
    site: Name,
    files: list[Listing],
    attributes: dict[str, Attribute] | None = None,
    expressions: dict[str, str] | None = None,
) -> str:
    """Replaces a site's set or, with an empty site, the collaboration's. Returns its manifest's SHA-256."""
    return c.wms.pilot_files.publish(c.caller, site, files, attributes or {}, expressions or {})


@table.add(AGENTS, Effect.READS)
def list_pilot_files(c: Context, site: Name = "") -> list[SetRecord]:
    """The collaboration's set, and those of the caller's sites."""
    return c.wms.pilot_files.records(c.caller, site)


@table.add(AGENTS, Effect.READS)
def get_pilot_manifests(c: Context, site: Name) -> PilotSets:
    """The hashes of the sets that a site's next pilot gets, where it fetches them, and what it hides."""
    sets = c.wms.pilot_files.sets(c.caller, site)
    return {**sets, "privatePaths": c.wms.tokens.private_paths(), "storage": c.wms.stores.origins}


@table.add(AGENTS, Effect.SERVES)
def put_pilot_log(c: Context, id: Id, text: str) -> bool:
    """Keeps the log that an agent has found of its pilot."""
    c.wms.pilot_logs.save(c.caller, id, text)
    return True


@table.add(AGENTS, Effect.READS)
def get_pilot_log(c: Context, id: Id) -> LogRecord:
    """The latest copy of a pilot's log."""
    return c.wms.pilot_logs.read(c.caller, id)
