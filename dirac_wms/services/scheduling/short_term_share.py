"""Bounds what past use may cost anybody, so that fair share holds over a minute as well as over a day.

A level is use for each unit of weight, less what has been written off. Only its differences among rivals
matter: those are the groups that have jobs waiting, or such owners of one group.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import sqlalchemy as sa

from dirac_wms.core.fair_share import Use
from dirac_wms.db.database import KEYS, Transaction
from dirac_wms.db.tables.share_tables import write_offs
from dirac_wms.services.common.settings import ServerSettings
from dirac_wms.services.jobdb.counts import Who, replace_rows
from dirac_wms.services.jobdb.ledger import Ledger

# The rivals' cores are taken at their peak, since short jobs leave gaps in the count.
_PEAK_HALF_LIFE_SECONDS = 60
# Less of a half-life than this isn't worth a write.
_LEAST_FADING = 0.01


class Rival(NamedTuple):
    who: Who  # a group has an empty owner
    weight: float
    use: float  # core-seconds
    cores: int  # that it holds
    job_seconds: float
    job_cores: int


class _WriteOff(NamedTuple):
    weight: float = 0.0  # with which it has been a rival ever since, or 0
    amount: float = 0.0  # of its level, which fades as use does
    at: float = 0.0


_STORED = sa.select(*write_offs.c["owner_group", "owner", *_WriteOff._fields]).where(
    write_offs.c.owner_group.in_(KEYS) | (write_offs.c.owner == "")
)


class ShortTermShare:
    """Every review starts from what a Match Maker last saved, so all who ask about turns agree."""

    def __init__(self, settings: ServerSettings) -> None:
        self._seconds = settings.share_catch_up_seconds
        self._half_life = settings.share_half_life_seconds
        self._write_offs: dict[Who, _WriteOff] = {}
        self._unsaved: set[Who] = set()
        self._peaks: dict[str, Use] = {}

    def level(self, who: Who, weight: float, use: float, now: float) -> float:
        return use / weight - self._written_off(who, now)

    def review(self, tx: Transaction, rivals: Mapping[str, Sequence[Rival]]) -> None:
        """Call it when rivals change, and every second or so. They are by group, with the groups under ""."""
        stored: dict[str, dict[Who, _WriteOff]] = defaultdict(dict)
        for group, owner, *rest in tx.rows_in(_STORED, list(rivals)):
            stored[group if owner else ""][group, owner] = _WriteOff(*rest)
        for among, some in rivals.items():
            present = {rival.who for rival in some}
            self._unsaved -= present
            self._write_offs |= dict.fromkeys(present, _WriteOff()) | stored[among]
            cores = self._cores(among, some, tx.now)
            if len(some) > 1:
                self._settle(some, cores / sum(rival.weight for rival in some), tx.now)
            for who, old in stored[among].items():
                if old.weight and (len(some) < 2 or who not in present):
                    self._write_off(who, 0.0, 0.0, tx.now)

    def save(self, ledger: Ledger) -> None:
        """What is lost with its transaction is found again by the next review."""
        if self._unsaved:
            ledger.exclude_others()
            rows = [
                {"owner_group": group, "owner": owner, **self._write_offs[group, owner]._asdict()}
                for group, owner in sorted(self._unsaved)
            ]
            self._unsaved.clear()
            replace_rows(ledger.tx, write_offs, rows)

    def _cores(self, among: str, rivals: Sequence[Rival], now: float) -> float:
        peak = self._peaks.get(among, Use()).by(now, _PEAK_HALF_LIFE_SECONDS)
        usual = sum(rival.use for rival in rivals) * math.log(2) / self._half_life
        cores = max(sum(rival.cores for rival in rivals), peak, usual, 1)
        self._peaks[among] = Use(0, cores, now)
        return cores

    def _settle(self, rivals: Sequence[Rival], pace: float, now: float) -> None:
        """`pace` is that at which levels rise while all get their shares."""
        levels = {rival: self.level(rival.who, rival.weight, rival.use, now) for rival in rivals}
        stayed = [rival for rival in rivals if self._write_offs[rival.who].weight == rival.weight]
        narrowed = self._narrowed({rival: levels[rival] for rival in stayed}, pace)
        going = _mean({rival: narrowed[rival] for rival in stayed if rival.cores} or narrowed or levels)
        for rival, level in levels.items():
            if rival not in narrowed:
                # One who has just come keeps its place in the order, but close to the others.
                lead, most = level - going, self._seconds * pace
                self._write_off(rival.who, rival.weight, lead - lead * most / (most + abs(lead)), now)
                continue
            faded = 1 - 0.5 ** (max(now - self._write_offs[rival.who].at, 0) / self._half_life)
            if narrowed[rival] != level or faded >= _LEAST_FADING:
                # A lead of a job or less doesn't fade, or rounding would always favour the same rival.
                job = rival.job_seconds * rival.job_cores / rival.weight
                kept = min(max(narrowed[rival] - going, -job), job) * faded
                self._write_off(rival.who, rival.weight, level - narrowed[rival] - kept, now)

    def _narrowed(self, levels: dict[Rival, float], pace: float) -> dict[Rival, float]:
        """A gap stays as far as whole jobs explain it. The rest came from room that the lower couldn't use.

        Closing a gap moves all who are above it together, so what they owe each other stands.
        """
        narrowed, excess, lower = {}, 0.0, None
        for upper in sorted(levels, key=levels.__getitem__):
            if lower:
                widths = upper.job_cores / upper.weight + lower.job_cores / lower.weight
                most = (self._seconds + 2 * upper.job_seconds) * pace
                most += max(upper.job_seconds, lower.job_seconds) * widths
                excess += max(levels[upper] - levels[lower] - most, 0.0)
            narrowed[upper], lower = levels[upper] - excess, upper
        return narrowed

    def _written_off(self, who: Who, now: float) -> float:
        old = self._write_offs.get(who)
        return old.amount * 0.5 ** (max(now - old.at, 0) / self._half_life) if old else 0.0

    def _write_off(self, who: Who, weight: float, more: float, now: float) -> None:
        self._write_offs[who] = _WriteOff(weight, self._written_off(who, now) + more, now)
        self._unsaved.add(who)


def _mean(levels: dict[Rival, float]) -> float:
    return sum(level * rival.weight for rival, level in levels.items()) / sum(each.weight for each in levels)
