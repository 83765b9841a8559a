"""Lists what was made from some files, stage by stage, and works out which of it a redo sends back."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache
from graphlib import CycleError, TopologicalSorter
from itertools import chain, groupby

from dirac_wms.core.errors import Conflict, TooLarge
from dirac_wms.core.identity import Caller
from dirac_wms.core.limits import PAGE_ROWS, SUBJOBS
from dirac_wms.core.records import Derivation, DerivedJob, DerivedStage
from dirac_wms.core.states import FINAL, LEASED, State
from dirac_wms.core.text import plural
from dirac_wms.db.database import chunks
from dirac_wms.services.common.steps import CHUNK
from dirac_wms.services.data.replicas import DataFile, superseded_among
from dirac_wms.services.jobdb.jobs import Job
from dirac_wms.services.redo import worklist
from dirac_wms.services.redo.input_names import may_read, may_see
from dirac_wms.services.redo.readers import Change, Reader, Readers

_LISTED_FILES = 100
_NAMED_FILES = 3


@dataclass(slots=True)
class _Node:
    job: Job
    sources: set[int] = field(default_factory=set)  # the jobs whose files it read
    among: range = range(0)  # the merge or the node that it is, or belongs to
    changes: dict[str, Change] = field(default_factory=dict)  # of its own input
    hindrance: str = ""  # why it can't be redone for those
    made: Sequence[str] = ()
    is_superseded: bool = False
    stage: int = 1
    is_stale: bool = False
    is_redone: bool = False


class Derived:
    """For one request. It follows no job that the caller may not know of."""

    def __init__(self, caller: Caller, readers: Readers, names: Sequence[str]) -> None:
        self._caller = caller
        self._scope = worklist.scope_for(caller)
        self._readers = readers
        self._nodes: dict[int, _Node] = {}
        self._unfollowed: list[Job] = []
        self._taken: dict[range, set[int]] = {}  # by merge or node, the jobs whose output it takes
        self._cycle = 0
        self._asked = list(names)
        # With the files of later stages that have changed since a job read them.
        self.names = set(names)
        self._start(readers.of_files(names))
        compared: set[tuple[int, str]] = set()
        while True:
            self._follow()
            self._judge()
            if not (siblings := list(readers.of_shared_input(self._to_redo(), compared))):
                return
            self._start(siblings)

    def _to_redo(self) -> list[Job]:
        return [node.job for node in self._nodes.values() if node.is_redone]

    def _node(self, job: Job) -> _Node:
        if job.id not in self._nodes:
            if len(self._nodes) == SUBJOBS:
                raise TooLarge(f"more than {SUBJOBS:,} jobs were made from these files: name fewer")
            self._nodes[job.id] = _Node(job)
            self._unfollowed.append(job)
        return self._nodes[job.id]

    def _start(self, found: Iterable[list[Reader]]) -> None:
        for some in found:
            self._add([each for each in some if may_see(self._caller, each.job)])

    def _add(self, found: Sequence[Reader]) -> None:
        for each in found:
            self._node(each.job)
        for job, changes, hindrance in self._readers.stale(found):
            node = self._nodes[job.id]
            node.changes |= changes
            node.hindrance = node.hindrance or hindrance

    def _follow(self) -> None:
        while self._unfollowed:
            jobs, self._unfollowed = self._unfollowed[:CHUNK], self._unfollowed[CHUNK:]
            made = self._readers.made(jobs)
            for job_id in self._readers.superseded(jobs):
                self._nodes[job_id].is_superseded = True
            for job_id, rows in made.items():
                self._nodes[job_id].made = sorted({row.name for row in rows})
            makers = {row.name: job_id for job_id, rows in made.items() for row in rows}
            for some in self._readers.of_results(made):
                self._add_later([each for each in some if may_see(self._caller, each.job)], makers)
            self._add_takers(jobs)

    def _add_takers(self, jobs: Sequence[Job]) -> None:
        """Each subjob of a node takes all of an earlier node's results, so they share one set of sources."""
        new = []
        for job, ids in self._readers.takers(jobs):
            new += [ids] * (ids not in self._taken)
            self._taken.setdefault(ids, set()).add(job.id)
        later = self._readers.jobs(chain.from_iterable(new))
        for ids in new:
            for job_id in filter(later.__contains__, ids):
                self._node(later[job_id]).among = ids

    def _add_later(self, found: Sequence[Reader], makers: dict[str, int]) -> None:
        """A result that its owner has only cleared away is not withdrawn from those that read it."""
        names = {name for each in found for name in each.read}
        gone = names - self._readers.files(names).keys()
        renamed = self._readers.reader.live(lambda tx: superseded_among(tx, gone))
        cleared = {n for n in gone - renamed if not self._nodes[makers[n]].job.learning.is_void}
        for job, read in found:
            self._node(job).sources.update(makers[name] for name in read)
        self._add(
            [Reader(job, {n: row for n, row in read.items() if n not in cleared}) for job, read in found]
        )
        for job, read in found:
            self.names.update(read.keys() & self._nodes[job.id].changes.keys())

    def _judge(self) -> None:
        nodes = self._nodes
        graph: dict[int | range, set[int | range]] = {
            n: {*node.sources, node.among} for n, node in nodes.items()
        }
        graph |= {ids: set(sources) for ids, sources in self._taken.items()}
        makers = {name: file.job_id for name, file in self._readers.files(self.names).items()}
        for job_id, node in nodes.items():
            graph[job_id].update(makers[name] for name in node.changes if makers.get(name) in nodes)
        try:
            order = list(TopologicalSorter(graph).static_order())
        except CycleError as error:
            order, self._cycle = list(nodes), min(each for each in error.args[1] if isinstance(each, int))

        @cache
        def telling(ids: range) -> list[_Node]:
            """One of each kind is enough."""
            sources = map(nodes.__getitem__, self._taken.get(ids, ()))
            return list({(each.stage, each.is_stale, each.is_redone): each for each in sources}.values())

        for node in (nodes[each] for each in order if isinstance(each, int)):
            job, sources = node.job, [*map(nodes.__getitem__, node.sources), *telling(node.among)]
            node.stage = max((each.stage + (not job.is_merge) for each in sources), default=1)
            has_run = job.state in LEASED or (job.state in FINAL and job.attempts > 0)
            node.is_stale = bool(node.changes) or (has_run and any(each.is_stale for each in sources))
            is_due = (node.changes and not node.hindrance) or any(each.is_redone for each in sources)
            is_left = node.is_superseded or (job.state is State.KILLED and not job.is_merge)
            node.is_redone = bool(is_due) and worklist.covers(self._scope, job) and not is_left

    def spare(self, gone: set[str]) -> None:
        """Withdraws none of these removed files. Raises Conflict if a result would have to go for one."""
        changes = (pair for node in self._nodes.values() if node.is_redone for pair in node.changes.items())
        if lost := sorted(gone.intersection(name for name, change in changes if change is Change.REMOVED)):
            more = f" and {len(lost) - _NAMED_FILES:,} more" * (len(lost) > _NAMED_FILES)
            raise Conflict(
                f"this would withdraw {plural(len(lost), 'removed file')} from the results: "
                f"{', '.join(lost[:_NAMED_FILES])}{more}. If you mean that, add --withdraw. If they were "
                "only cleared away, name just the files that have changed"
            )
        self.names -= gone

    def require_possible(self) -> None:
        """Raises Conflict if a job that is sent back could never run."""
        if not (jobs := self._to_redo()):
            return
        if self._cycle:
            raise Conflict(
                f"job {self._cycle} can't be redone: a file that it read has since been replaced by "
                "something that was made from its own result. Name other files"
            )
        coming = self.names.union(*(node.made for node in self._nodes.values() if node.is_redone))
        for some in chunks(jobs, CHUNK):
            found = self._readers.inputs(some)
            files = self._readers.files(name for each in found for name in each.read)
            for job, read in found:
                for name in sorted(read.keys() - files.keys() - coming - set(job.learning.withdrawn)):
                    raise Conflict(
                        f"job {job.id} can't be redone: it also read {name}, which has been removed. Put "
                        "that back, or `remake` it, or name it too if the job is to go without it"
                    )

    def submissions(self) -> list[int]:
        """Those that have a job to redo."""
        return sorted({job.root_id for job in self._to_redo()})

    def require_no_gap(self, lost: dict[int, str]) -> None:
        """Raises Conflict if a job would be sent back only to fail for want of one that can't run again."""
        for node in (
            each for each in self._nodes.values() if each.is_redone and each.job.root_id not in lost
        ):
            for source in (self._nodes[job_id] for job_id in sorted(node.sources)):
                if source.is_redone and source.job.root_id in lost:
                    raise Conflict(f"job {node.job.id} can't be redone, since {lost[source.job.root_id]}")

    def result(self, lost: dict[int, str]) -> Derivation:
        """`lost` says why some submissions couldn't be brought back from the archive."""
        for node in self._nodes.values():
            if node.is_redone and node.job.root_id in lost:
                node.is_redone, node.hindrance = False, lost[node.job.root_id]
        nodes = sorted(self._nodes.values(), key=lambda node: (node.stage, node.job.root_id, node.job.id))
        # Where there are too many to list, those that call for something come first.
        kept = sorted(nodes, key=lambda node: (not self._refusal(node), not node.is_stale))[:PAGE_ROWS]
        listed = {node.job.id for node in kept}
        files = self._readers.files(name for node in kept for name in node.made)
        archived = self._readers.archived({node.job.root_id for node in nodes})
        return {
            "Names": len(self._asked),
            "Stages": [
                self._stage(list(alike), archived)
                for _, alike in groupby(nodes, key=lambda node: (node.stage, node.job.root_id))
            ],
            "Jobs": [self._record(node, files) for node in nodes if node.job.id in listed],
            "Complete": len(kept) == len(nodes),
        }

    def _refusal(self, node: _Node) -> str:
        """Why a stale job is left as it is, unless that is only because of a job before it."""
        job = node.job
        if node.is_redone or not (node.is_stale or node.hindrance) or node.is_superseded:
            return ""
        if job.state is State.KILLED:
            return ""
        if not worklist.covers(self._scope, job):
            is_own = job.owner == self._caller.owner
            return f"it is of the group {job.owner_group}" if is_own else f"it belongs to {job.owner}"
        return node.hindrance

    def _stage(self, nodes: list[_Node], archived: set[int]) -> DerivedStage:
        job = nodes[0].job
        return {
            "Stage": nodes[0].stage,
            "JobID": job.root_id,
            "Owner": job.owner,
            "Archived": job.root_id in archived,
            "Jobs": len(nodes),
            "Stale": sum(node.is_stale for node in nodes),
            "Redone": sum(node.is_redone for node in nodes),
        }

    def _record(self, node: _Node, files: dict[str, DataFile]) -> DerivedJob:
        job, caller = node.job, self._caller
        made = [n for n in node.made if n in files and may_read(caller, files[n]) and not node.is_superseded]
        return {
            "JobID": job.id,
            "ParentID": job.parent_id or None,
            "Owner": job.owner,
            "Stage": node.stage,
            "IsMerge": job.is_merge,
            "Status": job.state.value if caller.is_operator or job.owner == caller.owner else None,
            "Files": made[:_LISTED_FILES],
            "FileCount": len(made),
            "Changes": [
                {"Name": name, "Change": change.value}
                for name, change in sorted(node.changes.items())[:_LISTED_FILES]
            ],
            "Stale": node.is_stale,
            "Superseded": node.is_superseded,
            "Redone": node.is_redone,
            "Refusal": self._refusal(node),
        }
