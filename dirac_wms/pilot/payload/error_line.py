"""Finds the line of a failed payload's standard error that says what went wrong."""

from __future__ import annotations

import enum
import os
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from dirac_wms.wire.messages import ERROR_LINE_CHARACTERS

# It reads so many bytes, so as to find the start of a huge line, and examines only the last lines' starts.
_READ_BYTES = 4 * 1024 * 1024
_MOST_LINES = 2000
_MOST_CHARACTERS = 200_000
# An error that more lines than this follow was most likely survived.
_NEAR_LINES = 10
# What goes wrong so soon after a crash follows from it.
_AFTERMATH_LINES = 20

_ESCAPES = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b]*(?:\x07|\x1b\\)?|[()][0-~])")
_NOT_TEXT = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ufffd]")
# A bar has no line end, so the next message follows it at once. Ranks and exception groups have a margin.
_MARGIN = re.compile(
    r"^(?:.{0,100}?(?:%\|[^|]*\| *\S{1,40}|\d\w{0,8}) \[[\d:]+[<,][^\]]*\]|\[rank\d+\]: | +\| )"
)
_PROGRESS = re.compile(r"\d ?%(?:\s*[|\[]|\s*$)|^\s*[\d.]+ ?%|[#=*.\u2580-\u259f]{10}|^\s*\d+/\d+\s*$")
_CARETS = re.compile(r"[\s|~]*\^[\s~^]*$")
_LEVEL = re.compile(r"\b(?:ERROR|CRITICAL|FATAL|SEVERE|WARN(?:ING)?|INFO|DEBUG|TRACE|NOTICE)\b")
_ERROR_LEVELS = ("ERROR", "CRITICAL", "FATAL", "SEVERE")
_REMARK = re.compile(
    r"\++ |#\d+ |\[dirac-wms |(?:Info|Warning) in <|(?:real|user|sys)\s+\d|[\d.]+user |\d+inputs\+"
    r"|\S*Traceback \(most|During handling of|The above exception|[Ss]tack backtrace:|Node\.js v|Usage:"
    r"|make(?:\[\d+\])?: (?:Entering|Leaving)|In file included from|.*: In function "
    r"|(?:[^:]*:){0,4}?\s*(?:\w*Warning|warning|[Nn]ote|[Hh]int|help|usage):|Try '.* --help'"
)
_ERROR = re.compile(
    r"(?<![\w/.-])(?<!no )(?<!\b0 )(?:\w*(?:error|exception)|fatal|fail(?:ed|ure)|cannot|can't|could ?n[o']t"
    r"|unable to|not found|no such|denied|refused|invalid|illegal|undefined|unbound|unexpected|timed out"
    r"|no space left|quota exceeded|out of memory|segmentation fault|killed|no rule to|does not exist)"
    r"(?![\w/-]|\.\w|: 0$)",
    re.IGNORECASE,
)
# These say only that something else has failed.
_ECHO = re.compile(
    r"\*\*\* (?:\[.*\] |Waiting for unfinished|Deleting )|not remade because of errors|ld returned \d+ exit"
    r"|Error is not recoverable|Exiting with failure status|Child returned status|\d errors? generated"
    r"|compilation terminated|^Execution halted|^Error termination|aborting due to|could not compile"
    r"|(?:^|\d +)Aborted(?: |$)|: line \d+: `|non-zero exit|Command exited with non-zero"
    r"|(?i:(?:exit(?:ed|ing)?|failed|finished|returned)(?: with)?(?: exit| return| error)?"
    r" (?:code|status):? -?\d+\W*$|\b(?:job|step|task|script|payload|command)(?: \S+)? failed\W*$)"
)
_CRASH = re.compile(
    r"Assertion .* failed|^Fatal Python error: |^panic: |^Fortran runtime error: |^SUMMARY: \w+Sanitizer"
    r"|^(?:free|malloc|realloc|munmap_chunk)\(\): |^double free or |^\*\*\* .* detected \*\*\*|^Fatal in <"
)
_PYTHON_FRAME = re.compile(r'\s+File ".*", line \d+(?:,|$)')
_PYTHON_EXCEPTION = re.compile(r"[A-Za-z_][\w.<>]*(?::|$)")
_OTHER_FRAME = re.compile(r"\s+at \S")  # Java's and JavaScript's
_JAVA_THREAD = re.compile(r'^(?:Exception in thread "[^"]*" |Caused by: )(?=[\w$]+\.)')
_TERMINATE = re.compile(r"terminate called after throwing an instance of '(.*)'")
_BREAK = "*** Break ***"
_ROOT_TRACE = re.compile(r"={59}$|\s*\*\*\* Break \*\*\*")
_PANIC = re.compile(r"thread '.*?' (?:\(\d+\) )?(panicked at .*|has overflowed its stack)")


class _Kind(enum.Enum):
    CRASH = enum.auto()  # a language's own report of what ended the program
    ERROR = enum.auto()
    ECHO = enum.auto()
    PLAIN = enum.auto()
    UNREAD = enum.auto()  # not a crash


class _Line(NamedTuple):
    kind: _Kind
    text: str


def read_error_line(descriptor: int, exit_code: int, secrets: Sequence[str] = ()) -> str:
    start = max(0, os.fstat(descriptor).st_size - _READ_BYTES)
    data = os.pread(descriptor, _READ_BYTES, start)
    for secret in secrets:
        data = data.replace(secret.encode(), b"(hidden)")
    data = data.replace(b"\r", b"\n")
    return error_line(data.partition(b"\n")[2] if start else data, exit_code)


def error_line(log: bytes, exit_code: int) -> str:
    """Empty if no line tells anything. Where a report takes two lines, they are joined."""
    lines: list[_Line] = []  # the last first
    for kind, text in reversed(list(_with_crashes(_last_lines(log)))):
        if kind is not _Kind.UNREAD:
            lines.append(_Line(kind, text))
        elif len(lines) <= _NEAR_LINES + _AFTERMATH_LINES and (read := _kind(text)):
            lines.append(_Line(read, text))

    def last(kind: _Kind, among: Sequence[_Line]) -> str:
        return next((line.text for line in among if line.kind is kind), "")

    near = lines[: _NEAR_LINES + 1]
    error_at = next((n for n, line in enumerate(near) if line.kind is _Kind.ERROR), len(lines))
    found = last(_Kind.CRASH, lines[: error_at + _AFTERMATH_LINES]) or last(_Kind.ERROR, near)
    # A program that a signal ended, or that thought all was well, had no last word.
    if not found and exit_code and not 128 < exit_code <= 192:
        found = last(_Kind.PLAIN, near) or last(_Kind.ECHO, near)
    return " ".join(found.split())[:ERROR_LINE_CHARACTERS]


def _last_lines(log: bytes) -> list[str]:
    """Without colours, progress bars' margins, blank lines and binary data."""
    lines, room = [], _MOST_CHARACTERS
    for raw in reversed(log.replace(b"\r", b"\n").rstrip().rsplit(b"\n", _MOST_LINES)[-_MOST_LINES:]):
        text = _ESCAPES.sub("", raw[: 2 * ERROR_LINE_CHARACTERS].decode(errors="replace"))
        text, strange = _NOT_TEXT.subn("\ufffd", text.strip("\0\b\a"))
        if strange <= len(text) // 5 and (text := _MARGIN.sub("", text).rstrip()):
            lines.append(text)
        if (room := room - len(text)) < 0:
            break
    return lines[::-1]


def _with_crashes(lines: list[str]) -> Iterator[_Line]:
    """Marks the reports of crashes, and leaves out their stack frames and quoted source."""
    traceback = _Kind.CRASH  # what the Python traceback that is being read counts as
    is_ignored = in_frames = False
    source = before = ""
    taken = 0
    for number, line in enumerate(lines):
        after = lines[number + 1] if number + 1 < len(lines) else ""
        text, previous, before = line.strip(), before, line
        if number < taken:
            continue
        if text.startswith("Exception ignored "):
            is_ignored = True
        elif text.endswith("Traceback (most recent call last):"):
            if not previous.startswith(("During handling", "The above exception")):
                # One that follows a logged error was caught, and the program may have gone on.
                level = _LEVEL.search(previous)
                traceback = _Kind.ERROR if level and level[0] in _ERROR_LEVELS else _Kind.CRASH
        elif _PYTHON_FRAME.match(line):
            in_frames, source = True, after.strip() if after.startswith("    ") else ""
        elif in_frames and _PYTHON_EXCEPTION.match(line):
            if text.endswith(":"):
                text, taken = f"{text} {after}", number + 2
            elif ":" not in text and source:
                text = f"{text} at `{source}`"
            if not is_ignored:
                yield _Line(_Kind.ECHO if "CalledProcessError: " in text else traceback, text)
            # A group's members follow it, and say more.
            in_frames = "ExceptionGroup: " in text
            is_ignored &= in_frames
        elif report := _crash(line, previous, after):
            yield report
            if text.startswith(_BREAK):
                # ROOT's stack traces lie between rules, and it may crash again as it ends.
                taken = 1 + max(n for n in range(number, len(lines)) if _ROOT_TRACE.match(lines[n]))
        elif line[0].isspace() and (in_frames or not _ERROR.match(text)):
            continue
        else:
            in_frames = False
            if not _CARETS.match(after):
                yield _Line(_Kind.UNREAD, text)


def _crash(line: str, previous: str, after: str) -> _Line | None:
    """The reports of C, C++, ROOT, Java, JavaScript and Rust."""
    text, more = line.strip(), after.strip()
    if thrown := _TERMINATE.search(line):
        what = more.removeprefix("what():") if more.startswith("what():") else ""
        return _Line(_Kind.CRASH, f"{thrown[1]}: {what}" if what else thrown[0])
    if panic := _PANIC.search(line):
        text = f"{panic[1]} {more}" if text.endswith(":") else panic[1]
        # A thread that joins one which has panicked gets no more than that.
        return _Line(_Kind.ECHO if text.endswith("Any { .. }") else _Kind.CRASH, text)
    if text.startswith(_BREAK):
        # ROOT reports an error, returns a null pointer and crashes on that.
        return _Line(_Kind.CRASH, previous if previous.startswith(("Error in <", "SysError in <")) else text)
    if _JAVA_THREAD.match(line) or (
        _OTHER_FRAME.match(after) and not line[0].isspace() and _ERROR.search(line)
    ):
        text = _JAVA_THREAD.sub("", text)
        is_cut = text.endswith(":") or (":" not in text and _OTHER_FRAME.match(after))
        return _Line(_Kind.CRASH, f"{text} {more}" if is_cut else text)
    return _Line(_Kind.CRASH, text) if not line[0].isspace() and _CRASH.search(text) else None


def _kind(text: str) -> _Kind | None:
    """None for a warning, a trace, progress and whatever else never tells the cause."""
    level = _LEVEL.search(text[:100])
    if (level and level[0] not in _ERROR_LEVELS) or _REMARK.match(text):
        return None
    if _ECHO.search(text):
        return _Kind.ECHO
    if level or _ERROR.search(text):
        return _Kind.ERROR
    return _Kind.PLAIN if any(map(str.isalpha, text)) and not _PROGRESS.search(text) else None
