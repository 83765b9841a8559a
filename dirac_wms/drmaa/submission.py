"""What a session must remember of one `runJob` or `runBulkJobs`. It is kept in the JDL."""

import hashlib
import hmac
import json
import os
from typing import NamedTuple

from dirac_wms import jdl
from dirac_wms.client.jdl_writer import DIALECT
from dirac_wms.drmaa.helpers import INDEX, JOB_ID

ATTRIBUTE = "DrmaaSubmission"
# They lie beside the job's input and whatever it writes, so they must not have a name that those may have.
STDOUT, STDERR = "drmaa-stream.out", "drmaa-stream.err"


class Submission(NamedTuple):
    bulk: tuple[int, int, int] | None = None  # the first index, the step and the count
    not_before: int = 0
    label: str = ""
    # Where transferred streams go on this machine. INDEX and JOB_ID are still in them.
    stdout: str = ""
    stderr: str = ""

    def ids(self, root_id: int) -> range:
        """Subjobs follow their parent."""
        return range(root_id + 1, root_id + 1 + self.bulk[2]) if self.bulk else range(root_id, root_id + 1)

    def targets(self, root_id: int, job_id: int) -> dict[str, str]:
        """By the name that each stream has in the job's output, the file that it is to be appended to."""
        index = self.bulk[0] + self.bulk[1] * (job_id - root_id - 1) if self.bulk else 0
        found = {}
        for name, letter, written in ((STDOUT, "o", self.stdout), (STDERR, "e", self.stderr)):
            if path := written.replace(INDEX, str(index)).replace(JOB_ID, str(job_id)):
                found[name] = f"{path}/{self.label}.{letter}{job_id}" if os.path.isdir(path) else path
        return found

    def signed(self, secret: str) -> str:
        """So that no server can have a session that reconnects write to a file of the server's choosing."""
        text = json.dumps(self)
        return f"{_signature(secret, text)} {text}".replace("%", "\\u0025")

    @classmethod
    def read(cls, text: str, secret: str) -> "Submission | None":
        """From a job's JDL. None unless this session wrote it."""
        note = str(jdl.parse(text, dialect=DIALECT).attributes(0).get(ATTRIBUTE, ""))
        signature, _, written = note.partition(" ")
        try:
            bulk, *rest = values = json.loads(written)
        except (ValueError, TypeError):
            return None
        is_ours = hmac.compare_digest(signature.encode(), _signature(secret, json.dumps(values)).encode())
        return cls(tuple(bulk) if bulk else None, *rest) if is_ours else None


def _signature(secret: str, text: str) -> str:
    return hmac.new(secret.encode(), text.encode(), hashlib.sha256).hexdigest()[:32]
