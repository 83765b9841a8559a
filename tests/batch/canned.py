"""Commands that give set answers, for the output that a healthy batch system can't be made to print."""

import os
import shlex

from dirac_wms.agents.batch.base import BatchJob, JobRef, new_name
from dirac_wms.agents.batch.registry import open_system
from dirac_wms.agents.settings import CeSettings


class Canned:
    def __init__(self, folder, kind):
        self.folder = folder
        self.kind = kind
        (folder / "bin").mkdir()
        (folder / "calls").touch()

    def answer(self, program, stdout="", stderr="", code=0):
        (self.folder / f"{program}.out").write_text(stdout)
        (self.folder / f"{program}.err").write_text(stderr)
        script = self.folder / "bin" / program
        script.write_text(
            f"#!/bin/sh\ncd {shlex.quote(str(self.folder))}\necho {program} >>calls\n"
            f"cat {program}.out; cat {program}.err >&2; exit {code}\n"
        )
        script.chmod(0o755)

    def calls(self):
        return (self.folder / "calls").read_text().split()

    def system(self, **settings):
        defaults = {
            "environment": {"PATH": f"{self.folder}/bin:{os.environ['PATH']}"},
            "event_log": str(self.folder / "events"),
        }
        return open_system(CeSettings(type=self.kind, **defaults | settings))

    def job(self, **fields):
        name = new_name()
        (self.folder / name).mkdir()
        return BatchJob(**{"name": name, "folder": self.folder / name, "body": "true"} | fields)

    def refs(self, *ids):
        return [JobRef(name=f"dw{number}", folder=self.folder, batch_id=it) for number, it in enumerate(ids)]
