"""What a CE advertises, what its pilots are told, and the batch job that carries one."""

import os
import shlex
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dirac_wms.agents.batch.base import BatchJob, BatchSystem
from dirac_wms.agents.batch.largest_node import set_by_site
from dirac_wms.agents.pilot_files import PLAIN, Start
from dirac_wms.agents.settings import CeSettings
from dirac_wms.agents.state import PilotEntry
from dirac_wms.agents.zipapp import BOOTSTRAP, PYTHON_FLAGS
from dirac_wms.core import pilot_sizes
from dirac_wms.core.pilot_sizes import DEFAULT_WALL_SECONDS, Size
from dirac_wms.pilot.common import spool
from dirac_wms.pilot.common.config import PilotConfig
from dirac_wms.pilot.host import node
from dirac_wms.wire.endpoint import Endpoint
from dirac_wms.wire.messages import LEVEL, Resources


@dataclass(frozen=True, slots=True)
class Shape:
    """What one of the CE's pilots has."""

    resources: Resources
    platform: str
    scratch: str  # where pilots make their folders; empty is the worker's TMPDIR


def advertisement(settings: CeSettings, shape: Shape, seconds: int, refusal: str) -> dict[str, object]:
    """`refusal` says why it takes no work now, and is empty if it does."""
    return {
        "name": settings.name,
        "type": settings.type,
        "available": not refusal,
        "reason": refusal[:500],
        **shape.resources,
        "seconds": seconds,
        "tags": settings.tags,
        "platform": shape.platform,
        "attributes": settings.attributes,
        "storage_elements": settings.storage_elements,
        "start": settings.start,
        "preempt": settings.preempt,
        "banned_users": settings.banned_users,
        "file_systems": settings.file_systems,
        "pilot_level": LEVEL,
        **settings.isolation.advertised(),
    }


def pilot_config(
    settings: CeSettings,
    shape: Shape,
    lifetime_seconds: int,
    pilot: PilotEntry,
    site: str,
    endpoint: Endpoint,
    start: Start = PLAIN,
) -> PilotConfig:
    folder, state = f"dirac-wms-pilot-{pilot.folder.name}", pilot.folder.parent.parent
    return PilotConfig(
        url=endpoint.url,
        token=endpoint.token,
        fingerprint=endpoint.fingerprint,
        site=site,
        scratch=f"{shape.scratch}/{folder}" if shape.scratch else folder,
        cores=shape.resources["cores"],
        memory_mb=shape.resources["memory_mb"] or None,
        disk_mb=shape.resources["disk_mb"] or None,
        gpus=shape.resources["gpus"],
        in_batch=settings.type != "local",
        platform=shape.platform,
        lifetime_seconds=lifetime_seconds,
        max_idle_seconds=settings.max_idle_seconds,
        give_up_seconds=settings.give_up_seconds,
        kill_grace_seconds=settings.kill_grace_seconds,
        cache_mb=settings.cache_mb,
        copy_commands=settings.copy_commands,
        isolation=settings.isolation.for_pilot(state),
        trusted_owners=settings.isolation.trusted_owners,
        file_systems=settings.file_systems_for_pilot(state),
        job_max_seconds=settings.job_max_seconds,
        attributes=settings.attributes,
        # The bootstrap passes on those that are its arguments.
        manifests=() if start.pilot_manifest else start.manifests,
        files_url=start.url,
        files_cache=settings.files_cache,
        proxies=settings.proxies,
        relay=start.relay,
        script_timeout_seconds=settings.script_timeout_seconds,
        failure_hold_seconds=settings.failure_hold_seconds,
    )


def batch_shape(settings: CeSettings, size: Size | None = None) -> Shape:
    """What the site has set stands above `size`, which by default is one core and nothing else."""
    size = (size or Size()).replacing(set_by_site(settings))
    return Shape(
        {"cores": size.cores, "memory_mb": size.memory_mb, "disk_mb": size.disk_mb, "gpus": size.gpus},
        settings.platform or node.platform(),
        settings.scratch,
    )


def wall_seconds(system: BatchSystem[Any]) -> int:
    """What a pilot asks of the batch system. Raises BatchError if that has to be asked and can't say."""
    given = system.settings.lifetime_seconds
    return given or min(DEFAULT_WALL_SECONDS, system.longest_seconds() or DEFAULT_WALL_SECONDS)


def longest_job_seconds(wall: int) -> int:
    """A little under the lifetime, so that no job calls for pilots that are too old by their first call."""
    return pilot_sizes.longest_job_seconds(pilot_sizes.lifetime_seconds(wall))


def preamble(system: BatchSystem[Any]) -> list[str]:
    """Shell lines that make the scratch folder, and set `$python` and PATH."""
    # HTCondor gives a job no PATH, and Python then can't tell where it is. bash's own ends with `.`.
    settings, lines = system.settings, ['export PATH="${PATH%:.}"']
    if os.path.isabs(settings.scratch):
        lines.append(f"mkdir -p {shlex.quote(settings.scratch)}")
    if settings.python.startswith("~/"):
        lines.append(f"python=~/{shlex.quote(settings.python[2:])}")
    else:
        lines.append(f"python={shlex.quote(settings.python or 'python3')}")
    if not settings.python and system.shared_folder and not settings.copies_files:
        # A worker's python3 is often too old, while the agent's is often on a shared disk.
        own = shlex.quote(os.path.realpath(sys.executable))
        lines.append(f"if {own} -ISc '' 2>/dev/null; then python={own}; fi")
    return lines


def direct_body(system: BatchSystem[Any], folder: Path) -> str:
    """For the batch job of the attempt that has this folder in the spool."""
    words = shlex.join([*PYTHON_FLAGS, str(folder / spool.ZIPAPP), "--spool", str(folder)])
    return "\n".join([*preamble(system), f'exec "$python" {words}'])


def batch_job(
    system: BatchSystem[Any], pilot: PilotEntry, zipapp: Path, wall: int, start: Start = PLAIN
) -> BatchJob:
    settings, file = system.settings, pilot.settings_file
    # A system's file transfer may not keep the mode, which the pilot insists on.
    lines = [f"chmod 600 {file.name}", *preamble(system)]
    program = zipapp.with_name(BOOTSTRAP) if start.pilot_manifest else zipapp
    hashes = map(shlex.quote, (start.pilot_manifest, *start.manifests) if start.pilot_manifest else ())
    words = ['exec "$python"', *PYTHON_FLAGS, f'"$PWD/{program.name}"', f'"$PWD/{file.name}"', *hashes]
    lines.append(" ".join(words))
    return BatchJob(
        name=pilot.record.name,
        folder=pilot.folder,
        body="\n".join(lines),
        files=(program, file),
        seconds=wall,
        **batch_shape(settings, pilot.record.size).resources,
    )
