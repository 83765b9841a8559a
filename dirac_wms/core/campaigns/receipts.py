"""The file that lists what went into a merged output."""

import itertools
import json
from collections.abc import Callable, Iterator
from typing import Any

from dirac_wms.core.errors import Conflict

NAME = "receipt.json"


def free_name(is_taken: Callable[[str], bool]) -> str:
    """Never that of an output."""
    names = itertools.chain([NAME], (f"receipt.{n}.json" for n in itertools.count(1)))
    return next(name for name in names if not is_taken(name))


class Receipt:
    """Its attributes grow as its text is read. A `merge_attempt` of 0 is the one that now stands."""

    def __init__(self, parent_id: int, merge_attempt: int, page_after: Callable[[int], Any]) -> None:
        self._parent_id = parent_id
        self._merge_attempt = merge_attempt
        self._page_after = page_after
        self.subjobs = 0
        self.summary: dict[str, Any] = {}
        self.empty: list[int] = []
        self.withdrawn: dict[str, None] = {}
        self.gaps: dict[str, Any] = {"Subjobs": 0, "Events": 0, "Files": 0, "JobIDs": []}

    def text(self) -> Iterator[str]:
        """The JSON, a page at a time."""
        page = self._page_after(0)
        attempt = self._merge_attempt or page["mergeAttempt"]
        head = {"JobID": self._parent_id, "MergeJobID": page["mergeJobID"], "MergeAttempt": attempt}
        self.summary = page.get("summary", {})
        head |= page.get("of", {})
        head |= {"MergeVersion": page["mergeVersion"], "Status": page.get("status"), **self.summary}
        if "parts" in page:
            head["Parts"] = page["parts"]
        yield f'{json.dumps(head)[:-1]}, "Subjobs": ['
        while page["mergeAttempt"] == attempt:
            yield "".join(map(self._line, page["items"]))
            if not page["next"]:
                tail = {"Empty": self.empty, "Gaps": self.gaps, "Withdrawn": list(self.withdrawn)}
                yield f"\n], {json.dumps(tail)[1:]}\n"
                return
            page = self._page_after(page["next"])
        raise Conflict(f"the merge of job {self._parent_id} was redone meanwhile: fetch its output again")

    def _line(self, line: dict[str, Any]) -> str:
        self.subjobs += 1
        self.withdrawn |= dict.fromkeys(line.get("Withdrawn", ()))
        if line.get("Empty"):
            self.empty.append(line["JobID"])
        if not line["Merged"]:
            self.gaps["Subjobs"] += 1
            self.gaps["Events"] += line.get("Events", 0)
            self.gaps["Files"] += len(line.get("InputData", ()))
            self.gaps["JobIDs"].append(line["JobID"])
        return f"{',' * (self.subjobs > 1)}\n{json.dumps(line)}"
