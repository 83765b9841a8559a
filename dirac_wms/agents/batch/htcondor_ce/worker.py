"""The process that makes one call to the CE. It reads a request in JSON, and answers with one line.

The bindings can hang, keep one configuration for a whole process, and reuse a session after its token has
been replaced. So each call has a process of its own, which is run as a file to start quickly.
"""

import contextlib
import json
import os
import signal
import sys
from pathlib import Path
from typing import Any


class LeftQueued(Exception):
    """A submission failed after the job was queued, and the job is still there."""


class Schedd:
    def __init__(self, host: str, name: str) -> None:
        # Importing it reads the configuration.
        import htcondor2

        self.condor = htcondor2
        htcondor2.enable_debug()
        found = htcondor2.Collector(host).locateAll(htcondor2.DaemonType.Schedd)
        names = [ad["Name"] for ad in found]
        wanted = name or (names[0] if len(names) == 1 else host.rpartition(":")[0])
        if wanted not in names:
            raise LookupError(f"it has no schedd called {wanted}, but {', '.join(names[:10]) or 'none'}")
        location = found[names.index(wanted)]
        # Most CEs let anybody read, so only this shows that the token is still good for something.
        self.user = htcondor2.ping(location, "WRITE")["MyRemoteUserName"]
        self.schedd = htcondor2.Schedd(location)

    def identity(self) -> str:
        return str(self.user)

    def query(self, constraint: str, names: list[str]) -> list[dict[str, object]]:
        ads = self.schedd.query(constraint, names)
        values = ({name: ad.eval(name) for name in names if name in ad} for ad in ads)
        return [{name: it for name, it in each.items() if type(it) in (int, str)} for each in values]

    def count_own(self, constraint: str) -> int:
        owner = json.dumps(self.user.rpartition("@")[0])
        return len(self.schedd.query(f"Owner == {owner} && {constraint}", ["ProcId"]))

    def submit(self, description: str) -> str:
        result = self.schedd.submit(self.condor.Submit(Path(description).read_text()), spool=True)
        batch_id = f"{result.cluster()}.0"
        try:
            self.schedd.spool(result)
        except Exception as error:
            try:
                self.remove([batch_id])
            except Exception:
                raise LeftQueued(f"job {batch_id} was queued, but: {error}") from None
            raise
        return batch_id

    def remove(self, ids: list[str]) -> None:
        totals = self.schedd.act(self.condor.JobAction.Remove, ids)
        if denied := totals["TotalPermissionDenied"]:
            raise PermissionError(f"PERMISSION DENIED to {self.user} to remove {denied} jobs")
        if failed := totals["TotalError"]:
            raise OSError(f"it failed to remove {failed} jobs")

    def retrieve(self, constraint: str) -> None:
        from dirac_wms.pilot.isolation import landlock

        if self.schedd.query(constraint, ["ProcId"]):
            # The bindings write wherever the job's ad says, and the CE has had that in its hands.
            with contextlib.suppress(OSError):
                landlock.write_only_in(os.getcwd())
            self.schedd.retrieve(constraint)


def configure(settings: dict[str, str], token: str, folder: str) -> None:
    """Only these settings count, and the token is the only credential. It is written to no disk."""
    for name in [name for name in os.environ if name.upper().startswith(("_CONDOR_", "BEARER_TOKEN"))]:
        del os.environ[name]
    # HTCondor looks for an IDTOKEN only in a folder, and for a SciToken also in this variable.
    in_memory = os.memfd_create("token")
    os.fchmod(in_memory, 0o600)
    os.write(in_memory, f"{token}\n".encode())
    os.symlink(f"/proc/self/fd/{in_memory}", f"{folder}/token")
    settings = {**settings, "SEC_TOKEN_DIRECTORY": folder, "SEC_TOKEN_SYSTEM_DIRECTORY": folder}
    os.environ.update({f"_CONDOR_{name}": value for name, value in settings.items()})
    os.environ.update(CONDOR_CONFIG="ONLY_ENV", BEARER_TOKEN=token)


def main() -> None:
    request = json.load(sys.stdin)
    # Unhandled, the signal ends a call that hangs even if the agent is no longer there to do so.
    signal.setitimer(signal.ITIMER_REAL, request["seconds"])
    # The library may print, which mustn't get into the answer.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    answer: dict[str, Any]
    try:
        configure(request["settings"], request["token"], request["folder"])
        schedd = Schedd(request["host"], request["schedd"])
        answer = {"value": getattr(schedd, request["method"])(*request["arguments"])}
    except Exception as error:
        answer = {"error": str(error), "uncertain": isinstance(error, LeftQueued)}
    with answers:
        json.dump(answer, answers)


if __name__ == "__main__":
    main()
