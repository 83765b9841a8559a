"""Prints a job's log as it is written. What is not the log goes to standard error."""

import codecs
import json
import sys
from typing import Literal

from dirac_wms.cli.display.text import note, printable, warn
from dirac_wms.client import Client
from dirac_wms.client.live import Piece, follow
from dirac_wms.core.states import FINAL, State


def print_as_it_comes(client: Client, job: int, stream: Literal["stdout", "stderr"], as_json: bool) -> None:
    # A character may be split between two pieces.
    decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
    last = Piece(0, b"", 0, "")
    for piece in follow(client, job, stream):
        _explain(job, last, piece)
        last = piece
        if as_json:
            if text := decoder.decode(piece.data):
                print(json.dumps({"JobID": job, "Attempt": piece.attempt, "Text": text}))
        elif sys.stdout.isatty():
            print(printable(decoder.decode(piece.data), keep="\r\n\t"), end="")
        else:
            sys.stdout.buffer.write(piece.data)
        sys.stdout.flush()
    if last.status != State.OUTPUTREADY:
        note(f"Job {job} is {last.status}: {printable(client.status(job)[0]['MinorStatus'])}")


def _explain(job: int, last: Piece, piece: Piece) -> None:
    if not (last.status or piece.attempt or piece.status in FINAL):
        note(f"Job {job} is {piece.status}; waiting for it to start")
    if last.attempt and piece.attempt != last.attempt:
        note(f"Attempt {piece.attempt} of job {job} begins")
    if piece.skipped:
        warn(f"{piece.skipped:,} bytes of this log were not kept")
