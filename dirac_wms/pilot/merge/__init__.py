"""The payload of a merge that has no MergeExecutable: `python pilot.pyz --merge STAGING_FOLDER`.

It runs in the attempt's folder, and talks to the pilot through these files in the staging folder.
"""

# From the pilot: the inputs as `listing` writes them, and the assignment's `merge` with its logs' names.
MANIFEST, ORDER = "inputs", "order"
# If it is there, shell text that runs the words after it in the job's container.
RUNNER = "runner"
# To the pilot, in JSON: the path that each output name now has, a MergeSummary, or why the merge failed.
RESULTS, SUMMARY, VERDICT = "results", "summary", "verdict"


class NotMergeable(Exception):
    """The message says why these parts don't make one file."""


def main(staging: str) -> int:
    from dirac_wms.pilot.merge.merger import run

    return run(staging)
