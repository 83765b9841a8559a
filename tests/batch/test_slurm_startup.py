"""A pilot's whole life on a real Slurm: Squid, validation, two users kept apart, retirement and its log."""

import hashlib
import re
from datetime import datetime

import pytest

from dirac_wms.pilot.host.lifetime import RETIRED
from tests.batch.contract import start_agent
from tests.support.accounts import MAPPED, mapped_accounts
from tests.support.batch import REAL, real_system
from tests.support.cluster import Cluster, until
from tests.support.squid import Squid

pytestmark = [*REAL, pytest.mark.e2e]

# Each waits until the other runs too, and then tries what it shouldn't be able to.
PAYLOAD = """\
echo "$$ $PWD" >{meeting}/{me}.part; chmod 644 {meeting}/{me}.part; mv {meeting}/{me}.part {meeting}/{me}
until [ -e {meeting}/{other} ]; do sleep 0.1; done
read -r pid folder <{meeting}/{other}
echo "$(id -un) $CMSSW_LIST $WRAPPED"
kill -0 "$pid" 2>/dev/null && echo "can signal the other"
ls "$folder" 2>/dev/null && echo "can read the other's folder"
cat "$SETTINGS_FILE" 2>/dev/null && echo "can read the token"
touch {meeting}/{me}.done
until [ -e {meeting}/{other}.done ]; do sleep 0.1; done
"""
CHECK = """\
add_config_line CMSSW_LIST "$(cat releases)"
add_condor_vars_line CMSSW_LIST S - + Y Y +
add_config_line SETTINGS_FILE "$(tr '\\0' '\\n' </proc/$PPID/cmdline | grep 'pilot.json$')"
add_condor_vars_line SETTINGS_FILE S - + Y N +
"""


def test_pilots_start_through_squid_validate_isolate_retire_and_send_their_logs(tmp_path):
    with (
        real_system("slurm") as slurm,
        mapped_accounts(slurm.user) as accounts,
        Squid() as squid,
        Cluster(tmp_path) as cluster,
    ):
        cluster.start_server("tls=true", "files_listen=127.0.0.1:0")
        cluster.write("all/check.sh", CHECK)
        cluster.write("all/releases", "CMSSW_14")
        cluster.write("site/a.wrapper", "export WRAPPED=wrapped")
        manifests = [
            cluster.json("pilots", "publish", *words)["SHA256"]
            for words in (["all"], ["site", "--site", "here"])
        ]
        meeting, jobs = accounts.new_folder(mode=0o1777), {}
        for me, other in (("ana", "bob"), ("bob", "ana")):
            jdl = cluster.script_job(PAYLOAD.format(meeting=meeting, me=me, other=other))
            token = cluster.cli("token", "create", me).stdout.strip()
            jobs[me] = cluster.submit(jdl, env={"DIRAC_WMS_TOKEN": token})
        scratch = accounts.new_folder()
        ce = slurm.settings(
            type="slurm",
            poll_seconds=0.3,
            slots=2,
            proxies=[squid.url],
            scratch=str(scratch),
            isolation={"method": "sudo", "account_map": str(accounts.map_file), "required": True},
            # The agent means it to live for an hour, so only Slurm can tell it of the three minutes.
            lifetime_seconds=3600,
            setup="scontrol update JobId=$SLURM_JOB_ID TimeLimit=3",
            job_max_seconds=150,
            failure_hold_seconds=0,
        )
        start_agent(cluster, ce)
        for me, job in jobs.items():
            cluster.cli("wait", job)
            assert cluster.output(job) == f"{MAPPED[me]} CMSSW_14 wrapped\n"

        own = hashlib.sha256((cluster.folder / "agent/pilot.pyz").read_bytes()).hexdigest()
        assert all("TCP_MISS/200" in squid.results(sha256) for sha256 in (own, *manifests))
        until(lambda: not any((cluster.folder / "agent/pilots").iterdir()), "the pilots to leave Slurm")
        pilot = next(each for each in cluster.client.pilots() if each["Reason"] == RETIRED)
        log = cluster.cli("pilots", "log", pilot["PilotID"]).stdout
        told = {name: int(value) for name, value in re.findall(r"'GLIDEIN_(\w+)': (\d+)", log)}
        assert told["Max_Walltime"] <= 162 and told["ToRetire"] == told["ToDie"] - 150
        assert datetime.fromisoformat(pilot["Ended"]).timestamp() >= told["ToRetire"]
        assert f"JobId={pilot['BatchID']} " in (completed := slurm.folder / "jobcomp.log").read_text()
        assert "JobState=TIMEOUT" not in completed.read_text()
        assert "Verified the pilot" in log and "Ran the collaboration's check.sh" in log
        assert [path.name for path in scratch.iterdir() if "cache" not in path.name] == []
