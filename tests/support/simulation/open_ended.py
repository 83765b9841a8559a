"""The story's open-ended campaigns: files trickle in, and in the end each campaign is closed."""

from collections import Counter

from dirac_wms.db import tables
from tests.support.archive import archived_rows
from tests.support.services import ANA, LEASE, OPERATOR, TRUE, select

JDL = f'OpenEnded = true; InputData = "/stream/*"; FilesPerJob = 2; GroupWaitTime = {LEASE}; MaxSubjobs = 9;'
_FILES = 6


class Stream:
    def __init__(self, story):
        self._story, self._world = story, story.world
        self._sent, self.has_closed = 0, False
        self._owed = {}  # by campaign, the files that were there before it was first told to close

    def arrive(self):
        """With a new campaign, until one has got as far as closing."""
        story = self._story
        is_alive = any(each.intent == "run" and each.phase != "refused" for each in self._campaigns())
        if not (is_alive or self.has_closed):
            name = f"job{len(story.requests)}"
            story.requests.append((name, f'{TRUE} JobName = "{name}"; Memory = 100; {JDL}', ANA))
            story.send(*story.requests[-1])
        self._sent += 1
        self._world.put(f"/stream/{story.chance.randrange(_FILES)}")

    def close(self):
        if self._sent > 3:
            self.close_all()

    def close_all(self):
        for parent in self._campaigns():
            self._close(parent.job_id)

    def _close(self, parent_id):
        there = {file.name for file in self._world.rows(tables.catalogue) if file.name.startswith("/stream/")}
        self._owed.setdefault(parent_id, there)
        self._world.wms.close_campaigns(select(parent_id))

    def _campaigns(self):
        return [row for row in self._world.rows(tables.progress) if row.files_taken is not None]

    def check(self, jobs):
        """Promise 8: no file is in two subjobs, a closed campaign lacks none, and the counts are true."""
        group = self._world.wms.intake._descriptions.group
        leaving = {row.job_id for row in archived_rows(self._world, tables.descriptions)}
        for parent in (parent for parent in self._campaigns() if parent.job_id not in leaving):
            groups = [group(parent.job_id, position) for position in range(parent.leaves)]
            taken = [name for names in groups for name in names]
            assert len(taken) == len(set(taken)) and all(0 < len(names) <= 2 for names in groups)
            assert parent.phase != "split" or self._owed[parent.job_id] <= set(taken)
            self.has_closed |= parent.phase == "split"
            states = Counter()
            for job_id, names in enumerate(groups, parent.first_id):
                states[jobs[job_id].state if job_id in jobs else "Ready"] += len(names)
            files = self._world.wms.monitoring.status(OPERATOR, parent.job_id)["Files"]
            assert (files["Done"], files["Failed"]) == (
                states["Outputready"],
                states["Failed"] + states["Killed"],
            )
            assert files["Processing"] + files["Done"] + files["Failed"] == len(taken)
