"""DRMAA 1.0's rules (GFD.133), as cases that run on any module with the interface of PyPI's `drmaa`.

    python conformance.py MODULE FOLDER [CASE...]

prints what each case observed, as JSON. `@expects` has what the specification asks for or, where that is
silent, what programs rely on. Each case has a process, a session and a folder, and they overlap.
"""

import fcntl
import importlib
import json
import multiprocessing
import os
import sys
import tempfile
import threading
import time
import traceback
from pathlib import Path

CASES = {}
PATIENCE = 120
AT_ONCE = 12
drmaa = None


def expects(observation):
    def register(case):
        CASES[case.__name__] = case, observation
        return case

    return register


def outcome(action, *arguments):
    """Its result, or the name of its exception."""
    try:
        return action(*arguments)
    except Exception as error:
        return type(error).__name__.removesuffix("Exception") or "Exception"


def template(script="true", **attributes):
    usual = {"remoteCommand": "/bin/sh", "args": ["-c", script], "workingDirectory": os.getcwd()}
    return drmaa.JobTemplate(**{**usual, "outputPath": ":/dev/null", "errorPath": ":/dev/null", **attributes})


def run(script="true", **attributes):
    return drmaa.Session.runJob(template(script, **attributes))


def held(**attributes):
    return run(jobSubmissionState=drmaa.JobSubmissionState.HOLD_STATE, **attributes)


def running():
    """Grid Engine says so of a job that is still on its way to the node, where a signal can miss it."""
    job = run(f"touch '{os.getcwd()}/began'; exec sleep 600")
    deadline = time.monotonic() + PATIENCE
    while not os.path.exists("began") and time.monotonic() < deadline:
        time.sleep(0.1)
    reach(job, "running")
    return job


def reach(job, state):
    deadline = time.monotonic() + PATIENCE
    while (found := drmaa.Session.jobStatus(job)) != state and time.monotonic() < deadline:
        time.sleep(0.2)
    return found


def await_forgetting(job):
    """Grid Engine forgets a job a moment after it has reported its end, and can hold it until then."""
    deadline = time.monotonic() + PATIENCE
    while not outcome(drmaa.Session.control, job, "hold") and time.monotonic() < deadline:
        time.sleep(0.2)


def ending(job):
    """Its last state, and what `wait` says."""
    drmaa.Session.synchronize([job], PATIENCE)
    state, info = drmaa.Session.jobStatus(job), drmaa.Session.wait(job, PATIENCE)
    assert info.jobId == job
    facts = [f"exit {info.exitStatus}"] * info.hasExited + [info.terminatedSignal] * info.hasSignal
    return " ".join([state, *facts, *["aborted"] * info.wasAborted])


def printed(script, **attributes):
    assert ending(run(script, outputPath=":printed", **attributes)) == "done exit 0"
    return read("printed")


def read(name):
    return Path(name).read_text() if Path(name).is_file() else None


def stamp(seconds):
    return time.strftime("%Y/%m/%d %H:%M:%S", time.localtime(seconds))


def script_file(name, text):
    Path(name).write_text(f"#!/bin/sh\n{text}\n")
    Path(name).chmod(0o755)


@expects(["AlreadyActiveSession", "NoActiveSession", "NoActiveSession", "NoActiveSession", "", "1.0", True])
def one_session_at_a_time(s):
    seen = [outcome(s.initialize)]
    s.exit()
    seen += [
        outcome(s.exit),
        outcome(s.createJobTemplate),
        outcome(s.jobStatus, "1"),
        s.contact,
        str(s.version),
    ]
    with s() as again:
        seen.append(bool(again.contact and again.drmsInfo and again.drmaaImplementation))
    s.initialize()
    return seen


@expects("InvalidContactString")
def bad_contact(s):
    s.exit()
    seen = outcome(s.initialize, "no such thing")
    s.initialize()
    return seen


@expects(
    ["/bin/x", ["1", "b", ""], {"A": "1=2"}, ["a@b"], True, False, "n", "drmaa_hold", ":o", "10:30", True]
)
def attributes_read_back(s):
    given = {
        "remoteCommand": b"/bin/x",
        "args": [1, b"b", ""],
        "jobEnvironment": {"A": "1=2"},
        "email": ["a@b"],
    }
    given |= {"joinFiles": 1, "blockEmail": False, "jobName": "n", "jobSubmissionState": "drmaa_hold"}
    given |= {"outputPath": ":o", "startTime": "10:30"}
    with drmaa.JobTemplate(**given) as made:
        return [*(getattr(made, name) for name in given), "drmaa_remote_command" in made.attributeNames]


@expects(["", [], False])
def unset_attributes(s):
    return [outcome(getattr, s.createJobTemplate(), name) for name in ("jobName", "args", "joinFiles")]


@expects(["InvalidAttributeValue", "drmaa_hold"])
def bad_value_keeps_the_old_one(s):
    made = template(jobSubmissionState="drmaa_hold")
    return [outcome(setattr, made, "jobSubmissionState", "later"), made.jobSubmissionState]


@expects(["InvalidAttributeFormat", "InvalidAttributeFormat"])
def bad_format(s):
    return [outcome(lambda: run(startTime="noon")), outcome(lambda: run(outputPath="/no/colon"))]


@expects(["DeniedByDrm"] * 3)
def refused_templates(s):
    templates = s.createJobTemplate(), template(jobCategory="none"), template(nativeSpecification="-nonsense")
    return [outcome(s.runJob, each) for each in templates]


@expects(["InvalidArgument"] * 5)
def bad_arguments(s):
    seen = [outcome(s.runBulkJobs, template(), *ends) for ends in ((0, 3, 1), (3, 1, 1), (1, 3, 0))]
    return [*seen, outcome(s.jobStatus, "x"), outcome(s.wait, "x")]


@expects(["InvalidJob"] * 4)
def unknown_job(s):
    seen = [outcome(s.jobStatus, "999999"), outcome(s.wait, "999999", 0)]
    return [*seen, outcome(s.control, "999999", "terminate"), outcome(s.wait, s.JOB_IDS_SESSION_ANY, 0)]


@expects(None)
def synchronize_unknown_job(s):
    return outcome(s.synchronize, ["999999"], 0)


@expects([None, None, None, 0])
def synchronize_with_no_list(s):
    job = run()
    seen = [outcome(s.synchronize, each, PATIENCE) for each in (job, job.encode(), s.JOB_IDS_SESSION_ALL)]
    return [*seen, s.wait(f" {job}", PATIENCE).exitStatus]


@expects([True] * 9 + [["a", "b"], "done exit 0"])
def odd_values_that_are_never_submitted(s):
    odd = [("outputPath", "/no/colon"), ("inputPath", ":"), ("errorPath", "a/b:c"), ("startTime", "noon")]
    odd += [("workingDirectory", "$drmaa_wd_ph$"), ("remoteCommand", "a\nb"), ("jobCategory", "a\nb")]
    odd += [("jobName", "a" * 300), ("outputPath", ":a/$drmaa_hd_ph$")]
    seen = [getattr(template(**{name: value}), name) == value for name, value in odd]
    return [*seen, template(args="ab").args, ending(run(email="a@b", jobName="a" * 300))]


@expects(["ID fit undefined\n", ["2\n", "3\n"]])
def grid_engines_variables(s):
    folder = os.path.relpath(os.getcwd(), os.path.expanduser("~"))
    given = {"jobName": "fit", "outputPath": f":~/{folder}/$JOB_NAME.$JOB_ID.$TASK_ID"}
    s.wait(job := run("echo $JOB_ID $JOB_NAME $SGE_TASK_ID", **given), PATIENCE)
    bulk = template("echo $SGE_TASK_ID", outputPath=f":$HOME/{folder}/task.$TASK_ID")
    s.synchronize(s.runBulkJobs(bulk, 2, 3, 1), PATIENCE)
    return [read(f"fit.{job}.0").replace(job, "ID"), [read("task.2"), read("task.3")]]


@expects(["done exit 0", "done exit 3", "done exit 137", "done SIGUSR2"])
def exit_status_and_signal(s):
    return list(map(ending, [run(script) for script in ("true", "exit 3", "exit 137", "kill -USR2 $$")]))


@expects([True] * 3)
def resource_usage(s):
    usage = s.wait(run("sleep 2"), PATIENCE).resourceUsage
    figures = {name: float(value) for name, value in usage.items() if isinstance(value, str)}
    in_order = 1e9 < figures["submission_time"] <= figures["start_time"] <= figures["end_time"]
    return [
        in_order,
        figures["ru_wallclock"] >= 1,
        {"cpu", "ru_maxrss", "maxvmem", "exit_status"} <= figures.keys(),
    ]


@expects('[a b][][$HOME][%j %s][*][it\'s "so"][x %n\\y]')
def arguments_and_environment_stay_text(s):
    words = ["-c", 'printf "[%s]" "$@" "$V"', "sh", "a b", "", "$HOME", "%j %s", "*", 'it\'s "so"']
    return printed("", args=words, jobEnvironment={"V": "x %n\\y"})


@expects(["old\nfed\n", "bad\n"])
def streams_are_fed_and_appended(s):
    Path("in").write_text("fed\n")
    Path("out").write_text("old\n")
    paths = {"inputPath": f":{os.getcwd()}/in", "outputPath": ":$drmaa_wd_ph$/out", "errorPath": ":err"}
    reach(run("cat; echo bad >&2", **paths), "done")
    return [read("out"), read("err")]


@expects(["1\n2\n3\n", None])
def joined_streams(s):
    return [printed("echo 1; echo 2 >&2; echo 3", joinFiles=True, errorPath=":err"), read("err")]


@expects(["out\n", "err\n", "out\nerr\n", 3])
def folder_as_path(s):
    os.mkdir("logs")
    given = {"jobName": "fit", "outputPath": ":logs", "errorPath": ":logs"}
    apart, joined = (run("echo out; echo err >&2", joinFiles=flag, **given) for flag in (False, True))
    s.synchronize([apart, joined], PATIENCE, True)
    return [
        *(read(f"logs/fit.{end}") for end in (f"o{apart}", f"e{apart}", f"o{joined}")),
        len(os.listdir("logs")),
    ]


@expects("found\n")
def home_placeholder(s):
    folder = os.path.relpath(os.getcwd(), os.path.expanduser("~"))
    s.wait(run("echo found", outputPath=f":{drmaa.JobTemplate.HOME_DIRECTORY}/{folder}/out"), PATIENCE)
    return read("out")


@expects("mine\n")
def command_in_the_working_directory(s):
    script_file("tool", "echo mine")
    return printed("", remoteCommand="./tool")


@expects([True, "made\n"])
def works_in_the_working_directory(s):
    return [printed("pwd; echo made > made") == f"{os.getcwd()}\n", read("made")]


@expects(["failed aborted"] * 3)
def missing_files_abort(s):
    jobs = run(remoteCommand="/no/such"), run(inputPath=":none"), run(outputPath=":none/out")
    return list(map(ending, jobs))


@expects("failed aborted")
def missing_working_directory(s):
    return ending(run(workingDirectory=f"{os.getcwd()}/none"))


@expects([])
def no_output_path(s):
    s.wait(s.runJob(drmaa.JobTemplate(remoteCommand="/bin/true", workingDirectory=os.getcwd())), PATIENCE)
    return sorted(name.rstrip("0123456789") for name in os.listdir())


@expects([3, ["in 2 2\n", "in 5 5\n", "in 8 8\n"]])
def bulk_jobs(s):
    index = drmaa.JobTemplate.PARAMETRIC_INDEX
    for number in (2, 5, 8):
        Path(f"in.{number}").write_text(f"in {number}")
    paths = {"inputPath": f":in.{index}", "outputPath": f":$drmaa_wd_ph$/out.{index}"}
    jobs = s.runBulkJobs(template('echo "$(cat) $SGE_TASK_ID"', **paths), 2, 9, 3)
    s.synchronize(jobs, PATIENCE, True)
    return [len(set(jobs)), [read(f"out.{number}") for number in (2, 5, 8)]]


@expects(["here\n", "here\n"])
def index_in_the_working_directory(s):
    for name in ("d1", "d2"):
        os.mkdir(name)
    folder = f"{os.getcwd()}/d{drmaa.JobTemplate.PARAMETRIC_INDEX}"
    s.synchronize(
        s.runBulkJobs(template("echo here", workingDirectory=folder, outputPath=":out"), 1, 2, 1), PATIENCE
    )
    return [read("d1/out"), read("d2/out")]


@expects([1] * 24)
def a_bulk_whose_jobs_all_fail(s):
    return [s.wait(job, PATIENCE).exitStatus for job in s.runBulkJobs(template("exit 1"), 1, 24, 1)]


@expects(["user_on_hold", "ExitTimeout", "ExitTimeout", "ExitTimeout", "done exit 0"])
def hold_time_out_and_release(s):
    job = held()
    seen = [
        s.jobStatus(job),
        outcome(s.wait, job, s.TIMEOUT_NO_WAIT),
        outcome(s.wait, s.JOB_IDS_SESSION_ANY, 1),
    ]
    seen.append(outcome(s.synchronize, [job], 1, True))
    s.control(job, drmaa.JobControlAction.RELEASE)
    return [*seen, ending(job)]


@expects(["user_on_hold", "done exit 0", "user_on_hold", "done exit 0"])
def one_job_of_a_bulk_and_then_all(s):
    first, second = s.runBulkJobs(template(jobSubmissionState="drmaa_hold"), 1, 2, 1)
    seen = [s.jobStatus(first)]
    s.control(first, "release")
    seen += [ending(first), s.jobStatus(second)]
    s.control(s.JOB_IDS_SESSION_ALL, "release")
    return [*seen, ending(second)]


@expects(["ResumeInconsistentState", "user_suspended", "SuspendInconsistentState", "running"])
def suspend_and_resume(s):
    job = running()
    seen = [outcome(s.control, job, "resume")]
    s.control(job, "suspend")
    seen += [reach(job, "user_suspended"), outcome(s.control, job, "suspend")]
    s.control(job, "resume")
    return [*seen, reach(job, "running")]


@expects(["SuspendInconsistentState", "ResumeInconsistentState", None, None, None])
def control_of_a_held_job(s):
    job = held(startTime=stamp(time.time() + 3600))
    return [outcome(s.control, job, action) for action in ("suspend", "resume", "hold", "release", "release")]


@expects([None, None])
def hold_and_release_of_a_running_job(s):
    job = running()
    return [outcome(s.control, job, action) for action in ("release", "hold")]


@expects(["HoldInconsistentState", None])
def control_of_an_ended_job(s):
    s.synchronize([job := run()], PATIENCE)
    await_forgetting(job)
    return [outcome(s.control, job, action) for action in ("hold", "terminate")]


@expects("failed SIGTERM")
def terminate_a_running_job(s):
    s.control(job := running(), "terminate")
    return ending(job)


@expects("failed aborted")
def terminate_a_queued_job(s):
    s.control(job := held(), "terminate")
    return outcome(ending, job)


@expects(["failed"] * 3)
def terminate_all(s):
    jobs = [running(), held(), run(startTime=stamp(time.time() + 3600))]
    s.control(s.JOB_IDS_SESSION_ALL, "terminate")
    s.synchronize([s.JOB_IDS_SESSION_ALL], PATIENCE)
    return list(map(s.jobStatus, jobs))


@expects(["system_on_hold", "user_system_on_hold", True])
def start_time(s):
    later, soon = run(startTime=stamp(time.time() + 3600)), int(time.time()) + 4
    seen = [s.jobStatus(later)]
    s.control(later, "hold")
    return [*seen, s.jobStatus(later), int(printed("date +%s", startTime=stamp(soon))) >= soon]


@expects([0, "InvalidJob", "InvalidJob", "InvalidJob", None, "InvalidJob"])
def reaping(s):
    kept, disposed = run(), run()
    s.synchronize([kept], PATIENCE, False)
    s.synchronize([disposed], PATIENCE, True)
    seen = [s.wait(kept, s.TIMEOUT_NO_WAIT).exitStatus, outcome(s.wait, kept, 0), outcome(s.jobStatus, kept)]
    seen += [outcome(s.wait, disposed, 0), outcome(s.synchronize, [kept], 0)]
    return [*seen, outcome(s.wait, s.JOB_IDS_SESSION_ANY, 0)]


@expects([True, 18])
def three_threads_submit_poll_and_wait_for_any(s):
    codes, reaped, faults = {}, [], []

    def work(number):
        try:
            for code in range(10 * number, 10 * number + 6):
                job = run(f"exit {code}")
                codes[job] = code
                # Another thread may have reaped it by now.
                assert outcome(s.jobStatus, job) in ("queued_active", "running", "done", "InvalidJob")
                if code % 2:
                    reaped.extend(s.wait(s.JOB_IDS_SESSION_ANY, PATIENCE) for _ in range(2))
        except Exception:
            faults.append(traceback.format_exc())

    threads = [threading.Thread(target=work, args=[number]) for number in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return faults or [{info.jobId: info.exitStatus for info in reaped} == codes, len(reaped)]


@expects(["user_on_hold", "InvalidJob", True, "again\n"])
def reconnecting(s):
    reaped, left, contact = run(), held(args=["-c", "echo again"], outputPath=":out"), s.contact
    s.wait(reaped, PATIENCE)
    s.exit()
    s.initialize(contact)
    seen = [s.jobStatus(left), outcome(s.wait, reaped, 0)]
    s.control(left, "release")
    return [*seen, s.wait(s.JOB_IDS_SESSION_ANY, PATIENCE).jobId == left, read("out")]


@expects("done exit 4")
def reconnecting_after_the_end(s):
    job, contact = run("exit 4"), s.contact
    s.synchronize([job], PATIENCE)
    await_forgetting(job)
    s.exit()
    s.initialize(contact)
    return outcome(ending, job)


@expects(["failed SIGTERM", "failed SIGTERM", "done exit 0", "done exit 0"])
def time_limits(s):
    """A soft limit is only an estimate."""
    kinds = "WallclockTimeLimit", "RunDurationLimit"
    jobs = outcome(
        lambda: [
            *(run("exec sleep 600", **{f"hard{kind}": 2}) for kind in kinds),
            *(run("exec sleep 3", **{f"soft{kind}": 1}) for kind in kinds),
        ]
    )
    return list(map(ending, jobs)) if isinstance(jobs, list) else jobs


@expects("failed aborted")
def deadline(s):
    return outcome(lambda: ending(held(deadlineTime=stamp(time.time() + 8))))


@expects("fed\n")
def transfer_files(s):
    Path("in").write_text("fed\n")
    return outcome(lambda: printed("cat", inputPath=":in", transferFiles="ioe"))


def under_lock(action, how):
    def locked(*arguments):
        with open(__file__) as lock:
            fcntl.flock(lock, how)
            return action(*arguments)

    return staticmethod(locked)


def observe(name):
    os.chdir(tempfile.mkdtemp(prefix=f"{name}-", dir=sys.argv[2]))
    os.chmod(".", 0o755)
    drmaa.Session.initialize()
    try:
        return CASES[name][0](drmaa.Session)
    except Exception:
        return traceback.format_exc()
    finally:
        outcome(drmaa.Session.control, drmaa.Session.JOB_IDS_SESSION_ALL, "terminate")
        outcome(drmaa.Session.exit)


if __name__ == "__main__":
    drmaa = importlib.import_module(sys.argv[1])
    if sys.argv[1] == "drmaa":
        # Grid Engine's library stops its event client by a number that a new session may just have got.
        drmaa.Session.initialize = under_lock(drmaa.Session.initialize, fcntl.LOCK_SH)
        drmaa.Session.exit = under_lock(drmaa.Session.exit, fcntl.LOCK_EX)
    names = sys.argv[3:] or list(CASES)[::-1]
    with multiprocessing.get_context("fork").Pool(AT_ONCE, maxtasksperchild=1) as pool:
        seen = dict(zip(names, pool.map(observe, names, chunksize=1), strict=True))
    print(json.dumps(seen))
