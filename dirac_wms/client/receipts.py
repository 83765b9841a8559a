"""Writes the receipt of a merged output, a page at a time."""

import itertools
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dirac_wms.client.session import Session
from dirac_wms.core.errors import Conflict

_NAME = "receipt.json"
_GAPS_NAMED = 5


@dataclass
class _Gaps:
    job_ids: list[int] = field(default_factory=list)
    events: int = 0
    files: int = 0

    def add(self, line: dict[str, Any]) -> None:
        self.job_ids.append(line["JobID"])
        self.events += line.get("Events", 0)
        self.files += len(line.get("InputData", ()))

    def summary(self) -> dict[str, object]:
        return {
            "Subjobs": len(self.job_ids),
            "Events": self.events,
            "Files": self.files,
            "JobIDs": self.job_ids,
        }

    def warning(self, parent: int, subjobs: int) -> str:
        amounts = ((self.events, "event"), (self.files, "input file"))
        lost = "".join(f", with {count:,} {noun}{'s' * (count > 1)}" for count, noun in amounts if count)
        ids = ", ".join(map(str, self.job_ids[:_GAPS_NAMED])) + " and more" * (
            len(self.job_ids) > _GAPS_NAMED
        )
        return f"job {parent}'s merge lacks {len(self.job_ids):,} of {subjobs:,} subjobs ({ids}){lost}"


def write_receipt(session: Session, parent: int, merge_attempt: int, folder: Path) -> str:
    """Returns the file's name, which is never that of an output. The listener is warned of gaps."""
    names = itertools.chain([_NAME], (f"receipt.{n}.json" for n in itertools.count(1)))
    name = next(name for name in names if not os.path.lexists(folder / name))
    gaps, subjobs = _Gaps(), 0
    with (folder / name).open("x", encoding="ascii") as sink:
        for number, page in enumerate(_pages(session, parent, merge_attempt)):
            if not number:
                head = {"JobID": parent, "MergeJobID": page["mergeJobID"], "MergeAttempt": merge_attempt}
                sink.write(f'{json.dumps(head)[:-1]}, "Subjobs": [')
            for line in page["items"]:
                sink.write(f"{',' if subjobs else ''}\n{json.dumps(line)}")
                subjobs += 1
                if not line["Merged"]:
                    gaps.add(line)
            session.listener.progressed(f"Writing job {parent}'s receipt", subjobs, 0)
        sink.write(f'\n], "Gaps": {json.dumps(gaps.summary())}}}\n')
    if name != _NAME:
        session.listener.warned(f"job {parent} has an output called {_NAME}, so its receipt is {name}")
    if gaps.job_ids:
        session.listener.warned(f"{gaps.warning(parent, subjobs)}; {name} has the details")
    return name


def _pages(session: Session, parent: int, merge_attempt: int) -> Iterator[Any]:
    after = 0
    while True:
        page = session.call("getJobReceipt", id=parent, after=after)
        if page["mergeAttempt"] != merge_attempt:
            raise Conflict(f"the merge of job {parent} was redone meanwhile: fetch its output again")
        yield page
        after = page["next"]
        if not after:
            return
