"""What the server has learned about a job from its earlier attempts and from its siblings."""

import math
from dataclasses import dataclass, field, replace

from dirac_wms.core.checkpoints import Saving
from dirac_wms.core.error_lines import ErrorLine
from dirac_wms.core.pilot_sizes import round_up
from dirac_wms.core.spec import Needs

# The time that a pilot must have left for a job which has outlasted one. It takes the place of CPUTime.
PILOT_TIME = "pilot_time"
# How the MinorStatus begins of a job that is held because no pilot has that time.
OUTLASTS_EVERY_PILOT = "It outlasts every pilot"
# By the name that pilots report, the field of Needs, and the words for it.
GROWING = {
    "memory": ("memory_mb", "MB of memory"),
    "wall": ("wall_seconds", "s of wall time"),
    "cpu": ("cpu_limit_seconds", "s of CPU time"),
    PILOT_TIME: ("expected_seconds", "s of a pilot's time"),
}
_VACATE_BUCKET_SECONDS = 600


@dataclass(frozen=True, slots=True)
class Learned:
    # By limit, what the job asked for and what it gets instead. It lapses when the owner changes the request.
    raised: dict[str, tuple[int, int]] = field(default_factory=dict)
    early_reads: tuple[str, ...] = ()  # for each attempt that was void, the log that it read too early
    image_kb: int = 0
    vacated_at: float = 0
    spared_attempt: int = 0  # the one that didn't count, because its node was suspect
    has_run: bool = False  # an attempt may have started its payload, and its owner hasn't waved that through
    # As in Needs, and how often every CE that takes the job has failed to fetch one of its URLs.
    unreachable: dict[str, str] = field(default_factory=dict)
    unreachable_until: int = 0
    unreachable_rounds: int = 0
    saving: Saving | None = None  # once an attempt has asked for its checkpoint
    error: ErrorLine | None = None  # only while it is Failed
    is_superseded: bool = False  # its program was mended while it ran, so a failure isn't final
    deleted_output: int = 0  # the attempt whose output was deleted while the job was archived
    is_redone: bool = False  # a redo has sent it back at some time
    is_repinned: bool = False  # it takes its input as it was when it was last rescheduled
    withdrawn: tuple[str, ...] = ()  # files of its input that it goes without
    is_void: bool = False  # it is Outputready with no result, since that was all of them

    def applied(self, needs: Needs) -> Needs:
        if self.unreachable:
            avoided = tuple(sorted(self.unreachable.items()))
            needs = replace(needs, unreachable=avoided, unreachable_until=self.unreachable_until)
        for limit, (asked, raised) in self.raised.items():
            if limit == PILOT_TIME:
                if needs.expected_seconds == asked and not needs.wall_seconds:
                    needs = replace(needs, expected_seconds=raised, time_is_computed=True)
            elif getattr(needs, GROWING[limit][0]) == asked:
                needs = replace(needs, **{GROWING[limit][0]: raised})  # type: ignore[arg-type]
        return needs

    def asked(self, limit: str, current: int) -> int:
        asked, raised = self.raised.get(limit, (current, current))
        return asked if raised == current else current

    def raising(self, limit: str, asked: int, raised: int) -> "Learned":
        return replace(self, raised={**self.raised, limit: (asked, raised)})

    def forgetting(self, limit: str) -> "Learned":
        return replace(self, raised={name: pair for name, pair in self.raised.items() if name != limit})

    def attributes(self) -> dict[str, int]:
        """Rounded, so that jobs which differ a little share a grid queue."""
        megabytes = round_up(math.ceil(self.image_kb / 1024))
        values = {
            "ImageSize": 1024 * megabytes,
            "MemoryUsage": megabytes,
            "LastVacateTime": int(self.vacated_at // _VACATE_BUCKET_SECONDS * _VACATE_BUCKET_SECONDS),
        }
        return {name: value for name, value in values.items() if value}


def grown(current: int, used: float, most: float) -> int:
    """The next limit, or 0 if the most that can be had wouldn't be enough or isn't worth an attempt."""
    raised = int(min(max(2 * current, 1.25 * used), most))
    return raised if raised > used and raised >= 1.1 * current else 0
