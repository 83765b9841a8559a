"""What `why` says of subjobs that run far longer than their siblings."""

from dirac_wms.core.records import StragglerRecord
from dirac_wms.core.states import State
from dirac_wms.core.text import straggling
from dirac_wms.services.forecast.service import Forecaster
from dirac_wms.services.jobdb.jobs import Job
from dirac_wms.services.why.records import Cause, Wait, cause


def with_stragglers(forecaster: Forecaster, job: Job, causes: list[Cause]) -> list[Cause]:
    """The causes of a parent or a subjob, with its stragglers taken out of those that merely run."""
    leased = next((each for each in causes if each["Kind"] == Wait.LEASED), None)
    may_straggle = job.is_parent or (job.parent_id and job.state in (State.RUNNING, State.DONE))
    if not (leased and may_straggle and (forecast := forecaster.forecast(job.root_id))):
        return causes
    found = [each for each in forecast.found if job.id in (job.root_id, each.run.job_id)]
    if not (worst := forecaster.records(found[:1])):
        return causes
    made = _cause(worst[0], len(found))
    if job.is_parent and forecast.stragglers.get("AtLeast"):
        made["AtLeast"] = True
    leased["Jobs"] -= len(found)
    return [made, *(each for each in causes if each["Jobs"] > 0)]


def _cause(worst: StragglerRecord, count: int) -> Cause:
    job_id = worst["JobID"]
    made = cause(Wait.STRAGGLER, f"Far slower than its siblings. It {straggling(worst)}", count, job_id)
    if "SecondAttemptSite" in worst:
        return made | {"Help": "The first of its two attempts to succeed stands."}
    made["Help"] = (
        f"See whether it is getting on, with `dirac-wms logs {job_id}`. "
        "If it hangs or its node is slow, run it again from the start."
    )
    made["Command"] = f"dirac-wms kill {job_id} && dirac-wms reschedule {job_id}"
    return made
