"""Sends one checkpoint to the server while the payload goes on."""

from __future__ import annotations

import logging
import threading
from typing import IO
from urllib.parse import urlencode

from dirac_wms.pilot.common.errors import Verdict
from dirac_wms.pilot.staging.input_sandbox import digest
from dirac_wms.pilot.staging.server_files import ServerFiles
from dirac_wms.wire.checkpoints import CHECKPOINT_PATH, Offer
from dirac_wms.wire.errors import Refused, StorageDown, WireError
from dirac_wms.wire.messages import Assignment

log = logging.getLogger(__name__)


def checkpoint_path(job: Assignment, sha256: str) -> str:
    return CHECKPOINT_PATH.format(job=job["job"], attempt=job["attempt"], sha256=sha256)


def verdict_of(error: WireError, doing: str) -> Verdict:
    if isinstance(error, Refused) and error.code == "stale_attempt":
        return Verdict.stopped()
    message = f"The checkpoint can't be {doing}: {error}"
    return Verdict("unavailable" if isinstance(error, StorageDown) else "lost", message)


class Upload:
    """It begins at once, and closes `file`. `server_files` is its own."""

    def __init__(self, job: Assignment, file: IO[bytes], offer: Offer, server_files: ServerFiles) -> None:
        self.cancel = server_files.cancel
        self._failure: Verdict | None = None
        self._thread = threading.Thread(target=self._send, args=(job, file, offer, server_files), daemon=True)
        self._thread.start()

    def wait(self, waiter: ServerFiles) -> None:
        """Raises a Verdict if the attempt can't go on. Cancelling `waiter` cancels the upload."""
        with waiter.aborting(self.cancel):
            self._thread.join()
        if self._failure:
            raise self._failure

    def _send(self, job: Assignment, file: IO[bytes], offer: Offer, server_files: ServerFiles) -> None:
        try:
            with file:
                size = file.tell()
                server_files.send(f"{checkpoint_path(job, digest(file))}?{urlencode(offer)}", file, size)
        except StorageDown as error:
            # The work is still here, and the next checkpoint holds it too.
            log.warning("Job %d: a checkpoint can't be saved: %s", job["job"], error)
        except WireError as error:
            self._failure = verdict_of(error, "saved")
        except Exception as error:
            self._failure = Verdict.of_error(error, "save the checkpoint")
