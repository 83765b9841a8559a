"""What pilot and server say of a job that read its log while lines were still on their way to it."""

from __future__ import annotations

from dirac_wms.wire.messages import FileKind

# By how these begin the server knows such an attempt, and which log it was.
READ_TOO_EARLY: dict[FileKind, str] = {
    "stdout": "A program read the log of standard output before the latest lines had reached it",
    "stderr": "A program read the log of standard error before the latest lines had reached it",
}


def direct_logs(early_reads: tuple[str, ...]) -> list[FileKind]:
    """The logs that a job is to write straight to their files, after attempts that read these too early.

    The first is taken for bad luck, since `grep -r` and `tar -v` object to reading their own output.
    """
    return [kind for kind in READ_TOO_EARLY if kind in early_reads] if len(early_reads) > 1 else []
