"""What `wait` and `run` say off a terminal."""

from dirac_wms.cli.display.progress import Reporter
from dirac_wms.cli.display.tables import failure_lines, time_left


def progress(done, **parent):
    counts = {"Outputready": done, "Waiting": 100 - done}
    record = {"JobID": 1, "Status": "Running", "MinorStatus": "", "Subjobs": counts, **parent}
    return {"final": False, "counts": counts, "parents": [record]}


def reports(capsys, moments, **options):
    now = 0
    reporter = Reporter(clock=lambda: now, **options)
    for moment in moments:
        reporter.counted(moment)
        now += 1
    return capsys.readouterr().err.splitlines()


def test_steady_progress_is_reported_ever_less_often(capsys):
    lines = reports(capsys, (progress(second // 36, SecondsLeft=3600 - second) for second in range(3600)))
    assert lines[0] == "100 jobs: 100% Waiting; about 60 minutes left"
    assert 10 < len(lines) < 20


def test_only_a_new_share_or_cause_is_news(capsys):
    quiet = [progress(5, SecondsLeft=second) for second in range(1000)]
    failing = [progress(5, FailureCauses=[{"Cause": "no\ndisk", "Count": 2, "JobID": 3}])] * 1000
    assert reports(capsys, quiet + failing) == [
        "100 jobs: 5% Outputready, 95% Waiting; about 3 seconds left",
        "100 jobs: 5% Outputready, 95% Waiting",
        r"  2 subjobs failed, such as 3: no\ndisk",
    ]


def test_each_hold_is_announced_once_and_at_once(capsys):
    held = progress(0, Status="Held", MinorStatus="Bad geometry")
    (line,) = reports(capsys, [held, held])
    assert "job 1 is held" in line and line.endswith("Bad geometry")
    assert reports(capsys, [held, progress(0), held]) == [line, line]
    assert reports(capsys, [held], attended=False) == []


def test_times_are_rounded_and_rare_causes_are_counted():
    assert [time_left(seconds).split()[1:3] for seconds in (0, 89, 90, 7200, 10**6)] == [
        *(["1", "second"], ["89", "seconds"], ["2", "minutes"], ["2", "hours"], ["12", "days"])
    ]
    job = {"JobID": 1, "Subjobs": {"Failed": 4}, "FailureCauses": [{"Cause": "x", "Count": 1, "JobID": 2}]}
    assert failure_lines(job) == [
        "Subjob 2 failed: x",
        "3 more failed; `jobs --parent 1 --status Failed` lists them",
    ]
