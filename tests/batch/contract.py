"""What every BatchSystem must do. A system's test file subclasses Contract and supplies the fixture `ce`."""

import contextlib
import json
import os
import re
import secrets
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

import msgspec
import pytest

from dirac_wms.agents.batch.base import BatchJob, State, new_name
from dirac_wms.agents.batch.errors import BatchError, Rejected
from dirac_wms.agents.batch.registry import open_system
from dirac_wms.agents.settings import CeSettings
from tests.support.cluster import until

GONE = (State.ENDED, State.MISSING)


class Bench:
    """A system, with jobs that are cancelled at the end."""

    def __init__(self, ce, folder):
        self.system = open_system(msgspec.convert(ce, CeSettings))
        self.folder = folder
        self._submitted = []

    def job(self, body="true", **needs):
        name = new_name()
        (self.folder / name).mkdir()
        return BatchJob(name=name, folder=self.folder / name, body=body, **{"seconds": 600} | needs)

    def submit(self, job):
        self._submitted.append(job.ref(self.system.submit(job)))
        return self._submitted[-1]

    def await_state(self, job, *states):
        return until(lambda: (now := self.system.status([job])[0]).state in states and now, states)

    def close(self):
        with contextlib.suppress(BatchError):
            self.system.cancel(self._submitted)
        self.system.close()


def start_agent(cluster, *ces, site="here"):
    config = cluster.write("agent.yaml", json.dumps({"site": site, "ces": ces}))
    state = cluster.folder / ("agent" if site == "here" else f"agent-{site}")
    return cluster.spawn("agent", "--config", config, "--state", state)


class Contract:
    # Text in the preview of a job with 3 cores, 700 MB, 1 GPU and 2 hours, under `placement`.
    previewed = ()
    placement = (("queue", "short"), ("account", "physics"))
    # Settings under which a submission is refused, and a pattern for the system's words.
    refused = (("queue", "nowhere"),)
    refusal = "nowhere"
    # Those that submit and list. A system with no commands overrides `unreachable` and `hanging`.
    commands = ()
    # Whether `status` still has an ended job's exit code.
    keeps_exit_code = True

    @pytest.fixture
    def ce(self):
        """The CE's settings, as a dictionary."""
        raise NotImplementedError

    @pytest.fixture
    def unreachable(self, ce, tmp_path):
        """Settings under which the system isn't there."""
        (tmp_path / "empty").mkdir()
        return self._with_path(ce, str(tmp_path / "empty"))

    @pytest.fixture
    def hanging(self, ce, tmp_path):
        """Settings under which the system never answers."""
        (tmp_path / "slow").mkdir()
        for name in self.commands:
            (tmp_path / "slow" / name).write_text("#!/bin/sh\nsleep 600\n")
            (tmp_path / "slow" / name).chmod(0o755)
        path = ce.get("environment", {}).get("PATH", os.environ["PATH"])
        return self._with_path(ce, f"{tmp_path}/slow:{path}")

    @staticmethod
    def _with_path(ce, path):
        environment = {**ce.get("environment", {}), "PATH": path}
        return {
            **ce,
            "ssh": "",
            "ssh_options": [],
            "run_as": "",
            "work_folder": "",
            "environment": environment,
        }

    @pytest.fixture
    def bench_for(self):
        folder = Path(tempfile.mkdtemp(prefix="jobs-"))
        folder.chmod(0o755)
        with contextlib.ExitStack() as stack:
            stack.callback(shutil.rmtree, folder, ignore_errors=True)
            yield lambda ce: stack.enter_context(contextlib.closing(Bench(ce, folder)))

    def test_a_job_gets_its_set_up_and_its_private_files(self, ce, bench_for, monkeypatch):
        monkeypatch.setenv("DIRAC_WMS_TOKEN", "the agent's")
        bench, secret = bench_for({**ce, "setup": "GREETING='set up'"}), secrets.token_hex()
        body = (
            'ls -l private.txt; cat private.txt; echo "$GREETING, ${DIRAC_WMS_TOKEN:-no token}" >&2; exit 7'
        )
        job = bench.job(body)
        (job.folder / "private.txt").touch(0o600)
        (job.folder / "private.txt").write_text(f"{secret}\n")
        job = replace(job, files=(job.folder / "private.txt",))
        assert secret not in bench.system.preview(job)
        ref = bench.submit(job)
        ended = bench.await_state(ref, *GONE)
        assert ended.exit_code in ((7,) if self.keeps_exit_code else (7, None)), ended
        log = until(lambda: "set up" in (text := bench.system.fetch_log(ref)) and text, "the log")
        assert secret in log and "set up, no token" in log
        assert re.search(r"^-r..------", log, re.MULTILINE), log
        for _ in range(2):
            bench.system.clean([ref])

    def test_jobs_are_found_in_bulk_and_by_name_and_only_our_own_are_cancelled(self, ce, bench_for):
        bench = bench_for(ce)
        first, second = (bench.submit(bench.job("sleep 600")) for _ in range(2))
        assert first.batch_id != second.batch_id
        bench.await_state(first, State.RUNNING)
        # As after a restart, when nothing is remembered.
        later = bench_for(ce).system
        found = later.status([first, bench.job().ref(), replace(second, batch_id="")])
        assert [each.state in GONE for each in found] == [False, True, False]
        assert found[1].state is State.MISSING
        assert later.id_key(found[2].batch_id) == later.id_key(second.batch_id)

        # A job of long ago, whose id the system has given out again.
        stale = bench.job().ref(second.batch_id)
        assert [each.state in GONE for each in later.status([stale, second])] == [True, False]
        later.cancel([stale])

        later.cancel([first])
        assert bench.await_state(first, *GONE).exit_code != 0
        assert bench.system.status([second])[0].state not in GONE
        bench.system.cancel([first, second])
        bench.await_state(second, *GONE)

    def test_it_tells_its_load(self, ce, bench_for):
        system = bench_for(ce).system
        assert system.check_access()
        until(lambda: system.load().queued == 0, "an empty queue")
        assert bench_for({**ce, "total_cpus": 123}).system.load().total_cpus == 123

    def test_resources_are_in_the_preview(self, ce, bench_for):
        bench = bench_for(ce | dict(self.placement))
        preview = bench.system.preview(bench.job(cores=3, memory_mb=700, gpus=1, seconds=7200))
        assert self.previewed
        assert [text for text in self.previewed if text not in preview] == [], preview

    def test_a_refusal_is_in_the_systems_words(self, ce, bench_for):
        bench = bench_for(ce | dict(self.refused))
        with pytest.raises(Rejected, match=self.refusal):
            bench.submit(bench.job())

    def test_an_absent_system_takes_nothing_and_loses_nothing(self, unreachable, bench_for):
        bench = bench_for(unreachable)
        with pytest.raises(Rejected):
            bench.submit(bench.job())
        with pytest.raises(BatchError):
            bench.system.status([bench.job().ref()])

    def test_a_hanging_system_is_a_failed_poll(self, hanging, bench_for):
        bench = bench_for({**hanging, "command_timeout_seconds": 0.5})
        with pytest.raises(BatchError):
            bench.system.status([bench.job().ref()])
        with pytest.raises(BatchError):
            bench.submit(bench.job())

    @pytest.mark.e2e
    def test_jobs_run_through_a_pilot(self, ce, shared_cluster):
        cluster, site = shared_cluster, new_name()
        quick = {"poll_seconds": 0.3, "max_idle_seconds": 0.3, "max_pilots": 1, "lifetime_seconds": 3600}
        job = cluster.submit(f'Executable = "/bin/echo"; Arguments = "hello"; CPUTime = 60; Site = "{site}";')
        agent = start_agent(cluster, quick | ce, site=site)
        try:
            cluster.await_state(job, "Outputready")
            assert cluster.output(job) == "hello\n"
            until(
                lambda: {each["State"] for each in cluster.client.pilots(site=site)} == {"ended"}, "its end"
            )
            # A quick pilot can be done before its agent has told the server its id.
            until(lambda: cluster.client.parameters(job)[0]["Parameters"].get("LocalBatchId"), "its id")
        finally:
            agent.terminate()
            agent.wait()
            print(cluster.logs())  # pytest shows this only for a test that failed
        batch_ids = {each["BatchID"] for each in cluster.client.pilots(site=site)} - {""}
        assert agent.returncode == 0
        assert cluster.client.parameters(job)[0]["Parameters"]["LocalBatchId"] in batch_ids
