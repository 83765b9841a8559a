"""Whether a resource has a job's Platform."""

import re
from typing import NamedTuple

from dirac_wms.core.spec import Needs
from dirac_wms.services.matching.resources import Resource

_ANY = ("any", "anyplatform")
# As `dirac-platform` prints it: Linux_x86_64_glibc-2.17 or Darwin_arm64_14.2. The last part may be missing.
_FORM = re.compile(r"(linux|darwin)_(x86_64|[a-z0-9]+)(?:_([a-z]*)-?(\d{1,9}(?:\.\d{1,9})*)?)?")
_SAME_MACHINE = {"amd64": "x86_64", "arm64": "aarch64"}


class _System(NamedTuple):
    kernel: str
    machine: str
    library: str
    version: tuple[int, ...]


def _read(name: str) -> _System | None:
    if not (parts := _FORM.fullmatch(name.lower())):
        return None
    version = tuple(map(int, parts[4].split("."))) if parts[4] else ()
    return _System(parts[1], _SAME_MACHINE.get(parts[2], parts[2]), parts[3] or "", version)


def _runs_on(wanted: _System, found: _System, has_container: bool) -> bool:
    """A container brings its own C library. One that nobody has measured is taken to be new enough."""
    if (wanted.kernel, wanted.machine) != (found.kernel, found.machine):
        return False
    if has_container or not wanted.version or not (found.library or found.version):
        return True
    return wanted.library == found.library and wanted.version <= found.version


def platform_objection(needs: Needs, resource: Resource) -> tuple[str, bool] | None:
    """Why the job can't run there, and whether a pilot might yet find that it can."""
    if needs.platform.lower() in (*_ANY, resource.platform.lower()):
        return None
    wanted, named = _read(needs.platform), _read(resource.platform)
    offered, measured = resource.platform, str(resource.attributes.get("System", ""))
    # A site that names a version is believed. Otherwise the pilot knows more than the CE's settings.
    if wanted and measured and not (named and named.version):
        offered = measured
    found = _read(offered)
    if wanted and found and _runs_on(wanted, found, needs.container):
        return None
    reason = f"needs the platform {needs.platform}, and this is {offered or 'unknown'}"
    return reason, bool(wanted and not found and resource.unseen)
