"""The sizes of pilot that a batch system refuses or leaves stuck, or that die. Other sizes go on."""

from collections.abc import Callable, Container, Mapping

from dirac_wms.agents.backoff import Backoff
from dirac_wms.core.pilot_sizes import Size

_FIRST_PAUSE_SECONDS = 60.0
_LONGEST_PAUSE_SECONDS = 1800.0
_REMEMBERED = 100
_REASON_CHARACTERS = 300


class RefusedSizes:
    """Each has a pause of its own, which doubles until a pilot of that size starts."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._known: dict[Size, tuple[Backoff, str]] = {}  # the latest last
        # Those whose pilots die at their start. After the pause they go one at a time.
        self.dying: set[Size] = set()

    def add(self, size: Size, words: str, died: bool = False) -> None:
        if died:
            self.dying.add(size)
        new = Backoff(self._clock, _FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS)
        backoff, _ = self._known.pop(size, (new, ""))
        self._known[size] = backoff, words
        if len(self._known) > _REMEMBERED:
            self.forget(next(iter(self._known)))
        # Pilots that were sent together share their cause.
        if not backoff.pause_seconds:
            backoff.fail()

    def forget(self, size: Size) -> None:
        self._known.pop(size, None)
        self.dying.discard(size)

    def is_paused(self, size: Size) -> bool:
        return size in self._known and bool(self._known[size][0].pause_seconds)

    def reasons(self, stuck: Mapping[Size, str], queued: Container[Size]) -> dict[Size, str]:
        """Of those that are `stuck` or in a pause.

        A death may be one node's fault, so it says nothing against pilots of that size that are `queued`.
        """
        paused = {
            size: words
            for size, (backoff, words) in self._known.items()
            if backoff.pause_seconds and not (size in self.dying and size in queued)
        }
        latest = list({**paused, **stuck}.items())[-_REMEMBERED:]
        return {size: words[:_REASON_CHARACTERS] for size, words in latest}
