"""An adapter set up against its stand-in, for tests of one system's own ways."""

import pytest

from dirac_wms.agents.batch.base import BatchJob, State, new_name
from dirac_wms.agents.batch.registry import open_system
from dirac_wms.agents.batch.runner import Result
from dirac_wms.agents.settings import AgentSettings, CeSettings, NodeType
from dirac_wms.core.settings import parse_settings
from tests.batch.standins.site_folder import StandIn
from tests.support.cluster import until
from tests.support.needs import ROOT

TYPES = ("pbs", "torque", "lsf", "loadleveler", "custom", "bqs")
NODE_TYPES = {"fast": NodeType(nodes=8, cores=8), "Large": NodeType(nodes=8, cores=8, selector="bigmem")}
GROUPS = ({"type": "fast", "nodes": 2, "processes": 4}, {"type": "large", "nodes": 4, "processes": 8})


def example(kind):
    """The CEs of the type's file in config/."""
    return parse_settings(AgentSettings, (ROOT / "config" / f"agent-{kind}.yaml").read_bytes()).ces


def stand_in(kind, folder):
    """`custom` is tried as its example has it, which describes LSF."""
    return StandIn("lsf" if kind == "custom" else kind, folder)


def adapter(kind, **settings):
    options = (example(kind)[0].options if kind == "custom" else {}) | settings.pop("options", {})
    return open_system(CeSettings(type=kind, options=options, **settings))


def reply(stdout="", stderr="", code=0):
    return Result("command", code, stdout.encode(), stderr)


def recorded(name):
    """The samples belong to other projects, so they are kept outside this one."""
    path = ROOT.parent / "shared" / "batch" / "recorded" / name
    if not path.is_file():
        pytest.skip(f"the recorded sample {name} is not here")
    return path.read_text()


class Bench:
    def __init__(self, kind, site, folder):
        self.kind, self.site, self.folder = kind, site, folder
        self.configure()

    def configure(self, **settings):
        self.system = adapter(self.kind, environment=self.site.environment, **settings)

    def job(self, body="true", parent="jobs", **needs):
        name = new_name()
        folder = self.folder / parent / name
        folder.mkdir(parents=True)
        return BatchJob(name=name, folder=folder, body=body, **needs)

    def submit(self, body="true", **needs):
        job = self.job(body, **needs)
        return job.ref(self.system.submit(job))

    def understood(self, **needs):
        """What the system makes of a job with these needs."""
        return self.site.job(self.submit(**needs).name)

    def running(self, body=""):
        job = self.submit(f"{body}\necho started\nsleep 600 & wait")
        until(lambda: "started" in self.system.fetch_log(job), "the job to start")
        until(lambda: self.site.job(job.name)["phase"] == "running", "the system to know it")
        return job

    def ended(self, job):
        until(lambda: self.site.job(job.name)["phase"] == "ended", "the job to end")
        status = self.status(job)
        assert status.state in (State.ENDED, State.MISSING)
        return status

    def status(self, job):
        return self.system.status([job])[0]
