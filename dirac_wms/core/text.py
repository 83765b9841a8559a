"""Text for people and from them: values in words, and what a user wrote, read and made safe to show."""

import json

from dirac_wms.core.records import CheckpointRecord, FileCounts, StragglerRecord


def printable(value: object, keep: str = "") -> str:
    """Writes each control character as its escape, but for those in `keep`."""
    text = "" if value is None else str(value)
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or c in keep else c.encode("unicode_escape").decode() for c in text)


def plural(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def rough_duration(seconds: int) -> str:
    for unit, size in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 1.5 * size:
            return f"{round(seconds / size):,} {unit}"
    return plural(max(seconds, 1), "second")


def time_left(seconds: int) -> str:
    return f"about {rough_duration(seconds)} left"


def straggling(job: StragglerRecord) -> str:
    """The rest of a sentence about it."""
    place = f"on {job['Host']} at {job['Site']}" if job["Host"] else f"at {job['Site']}"
    seconds, usual = rough_duration(job["Seconds"]), rough_duration(job["UsualSeconds"])
    second = f". It has a second attempt at {job['SecondAttemptSite']}" if "SecondAttemptSite" in job else ""
    return printable(f"has run for {seconds} {place}, and the usual time is {usual}{second}")


def files_by_state(files: FileCounts) -> str:
    return (
        f"Files: {files['Waiting']:,} waiting, {files['Processing']:,} being processed, "
        f"{files['Done']:,} done, {files['Failed']:,} failed"
    )


def last_checkpoint(saved: CheckpointRecord) -> str:
    when = saved["Time"][:19].replace("T", " ")
    return (
        f"Checkpoint {saved['Number']:,} holds {rough_duration(saved['Seconds'])} of work. "
        f"Attempt {saved['Attempt']} saved it at {when} UTC"
    )


def decode(data: bytes) -> str:
    """A user's file, saved as UTF-8, UTF-16, UTF-32 or Windows-1252.

    Valid UTF-8 is never read as anything else. Statistical detectors misread short text such as "√s".
    """
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError:
        return data.decode("cp1252", "replace")
