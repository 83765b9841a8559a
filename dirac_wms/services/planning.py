"""Lets a parent be split once its dependencies are met, and divides its input files among subjobs."""

from collections.abc import Sequence

from dirac_wms import jdl
from dirac_wms.core import logical_names
from dirac_wms.core.errors import BadInput, TooLarge
from dirac_wms.core.grouping import InputFile, group_files
from dirac_wms.core.limits import CAMPAIGN_FILES, JOB_FILES, SUBJOBS
from dirac_wms.core.merging import MergeTree
from dirac_wms.core.progress import Intent, Phase, Progress
from dirac_wms.core.states import State
from dirac_wms.db.database import Transaction, chunks
from dirac_wms.services.descriptions import pack_groups, save_sections
from dirac_wms.services.jobs import Job
from dirac_wms.services.ledger import JobDb, Ledger
from dirac_wms.services.parents import load_progress
from dirac_wms.services.readiness import Finding, examine_jobs, no_match
from dirac_wms.services.replicas import files_named, resolve


def total_jobs(description: jdl.Description, leaves: int) -> int:
    return MergeTree(leaves, description.merge.fan_in).total if description.merge and leaves else leaves


def check_parent(db: JobDb, parent: Job, description: jdl.Description) -> None:
    """Takes the parent out of its CHECK phase, unless things change meanwhile."""
    groups: list[list[str]] = []
    unmatched, refusal = "", None
    blocked = db.read(lambda tx: examine_jobs(tx, description.depends_on))
    if description.kind == "files" and not blocked:
        try:
            groups, unmatched = db.read(lambda tx: _divide(tx, parent, description.file_split))
            if groups:
                description.resized(len(groups))  # which checks the last subjob
        except BadInput as error:
            refusal = Finding(State.FAILED, error.message)
    sections, total = (pack_groups(groups), total_jobs(description, len(groups))) if groups else ({}, 0)

    def decide(ledger: Ledger) -> None:
        tx = ledger.tx
        first_id = ledger.reserve_ids(total) if total else 0
        ledger.exclude_others()
        current = load_progress(tx, [parent.id])[parent.id]
        if current.phase is not Phase.CHECK:
            return
        finding = (
            examine_jobs(tx, description.depends_on)
            or refusal
            or (no_match(unmatched) if unmatched else None)
        )
        if current.intent is Intent.KILL:
            finding = Finding(State.READY)  # until it is rescheduled
        if not finding and blocked:
            return

        def edit(progress: Progress) -> None:
            if finding:
                progress.phase = Phase.REFUSED if finding.state is State.FAILED else Phase.BLOCKED
                progress.blocker = finding.reason
                return
            progress.phase, progress.blocker = Phase.SPLITTING, ""
            if groups:
                progress.first_id, progress.leaves, progress.total = first_id, len(groups), total

        if not finding:
            save_sections(tx, {parent.id: sections})
        (finding or Finding(State.WAITING)).watch(ledger, parent)
        ledger.news.signals = True
        ledger.edit_parent(parent.id, edit)

    db.change(decide)


def _divide(tx: Transaction, parent: Job, split: jdl.FileSplit) -> tuple[list[list[str]], str]:
    """The groups, or else a pattern that matches nothing yet."""
    written = [logical_names.clean(name, patterns=True) for name in split.input_data]
    names, unmatched = resolve(tx, written, (parent.owner, parent.owner_group), CAMPAIGN_FILES)
    files = [file for some in chunks(names) for file in _input_files(tx, parent, some)]
    groups = group_files(files, min(split.files_per_job or JOB_FILES, JOB_FILES), split.bytes_per_job)
    if len(groups) > SUBJOBS:
        raise TooLarge(f"the files make {len(groups):,} subjobs, and the limit is {SUBJOBS:,}")
    return groups, unmatched


def _input_files(tx: Transaction, parent: Job, names: Sequence[str]) -> list[InputFile]:
    known = {
        name: InputFile(name, file.size, file.elements)
        for name, file in files_named(tx, names).items()
        if file.readable_by(parent.owner, parent.owner_group)
    }
    return [known.get(name) or InputFile(name, None, frozenset()) for name in names]
