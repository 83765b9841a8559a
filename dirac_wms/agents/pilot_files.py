"""The agent's part in a pilot's start: it publishes the site's set and the pilot, and names the manifests."""

import base64
import hashlib
import io
import json
import logging
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from dirac_wms.agents.settings import AgentSettings, CeSettings
from dirac_wms.pilot.bootstrap import SPOOL_NAME
from dirac_wms.wire.errors import WireError
from dirac_wms.wire.relay import RelayAccess
from dirac_wms.wire.startup import FILE_PATH, Listed, Manifest, PilotSets
from dirac_wms.wire.transport import Connection

log = logging.getLogger(__name__)

# The server forgets a file that no set lists, unless it is put again now and then.
_PUT_AGAIN_SECONDS = 3600


class Start(NamedTuple):
    """What one pilot starts with. By default that is only the zipapp, which travels with its batch job."""

    url: str = ""
    manifests: tuple[str, ...] = ()
    pilot_manifest: str = ""  # if the bootstrap is to fetch the zipapp
    relay: RelayAccess | None = None


PLAIN = Start()


class StartFiles:
    def __init__(self, settings: AgentSettings, zipapp: Path) -> None:
        """Raises BadInput if the site's set can't be read."""
        self._site = settings.site
        self._zipapp = zipapp
        self._unpublished = None
        if settings.pilot_files:
            # It loads the whole client, which `run` would otherwise wait for.
            from dirac_wms.client.pilot_files import FileSet

            self._unpublished = FileSet.read(Path(settings.pilot_files).expanduser())
        self._pilot_manifest = ""
        self._put_at = -math.inf

    def publish(self, connection: Connection) -> None:
        """The set that the settings name, once."""
        if self._unpublished:
            sha256 = self._unpublished.publish(connection.call, self._site)
            log.info("Published the site's files for pilots, with the manifest %s", sha256)
            self._unpublished = None

    def start(self, connection: Connection, ce: CeSettings, sets: PilotSets) -> Start:
        """`sets` is what the server said as it made the pilot."""
        if "privatePaths" in sets:
            ce.isolation.hide_servers(sets["privatePaths"])
        if not (sets["manifests"] or ce.proxies):
            return PLAIN
        if ce.type == "local":
            return Start(sets["url"], tuple(sets["manifests"]))
        if time.monotonic() >= self._put_at + _PUT_AGAIN_SECONDS:
            data = self._zipapp.read_bytes()
            sha256 = _put(connection, data)
            item = Listed(name=self._zipapp.name, kind="regular", sha256=sha256, size=len(data), attribute="")
            manifest = Manifest(role="pilot", files=[item], attributes={}, expressions={})
            self._pilot_manifest = _put(connection, json.dumps(manifest, sort_keys=True).encode())
            self._put_at = time.monotonic()
        return Start(sets["url"], tuple(sets["manifests"]), self._pilot_manifest)


class SpooledFiles:
    """For direct mode, whose workers have no network. It keeps the present sets. Any thread may use it."""

    def __init__(self, site: str, ce: CeSettings) -> None:
        self._site = site
        self._ce = ce
        self._files: dict[str, bytes] = {}

    def fill(self, connection: Connection, put: Callable[[str, bytes], object]) -> list[str]:
        """Gives `put` each file under its name in the spool, and returns the manifests. Raises WireError."""
        sets: PilotSets = connection.call("getPilotManifests", {"site": self._site})
        if "privatePaths" in sets:
            self._ce.isolation.hide_servers(sets["privatePaths"])
        known, files = self._files, {}

        def get(sha256: str) -> bytes:
            files[sha256] = known[sha256] if sha256 in known else _download(connection, sha256)
            return files[sha256]

        for sha256 in sets["manifests"]:
            for item in json.loads(get(sha256))["files"]:
                get(item["sha256"])
        self._files = files
        for sha256, data in files.items():
            put(SPOOL_NAME.format(sha256), data)
        return sets["manifests"]


def _put(connection: Connection, data: bytes) -> str:
    connection.call("putPilotFile", {"data": base64.b64encode(data).decode()})
    return hashlib.sha256(data).hexdigest()


def _download(connection: Connection, sha256: str) -> bytes:
    sink = io.BytesIO()
    connection.download(FILE_PATH.format(sha256=sha256), sink)
    if hashlib.sha256(sink.getvalue()).hexdigest() != sha256:
        raise WireError(f"the server's copy of the pilots' file {sha256} has been altered")
    return sink.getvalue()
