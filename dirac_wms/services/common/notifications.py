"""Tells waiting parts of the server that something was committed. Losing one only lengthens a wait."""

from collections.abc import Callable
from dataclasses import dataclass, field


@dataclass(slots=True)
class Notification:
    """What a committed transaction has changed, so that the threads and calls that wait for it can wake."""

    due: bool = False  # the Optimizer has work
    splitting: bool = False  # the Splitter has work
    growing: bool = False  # a campaign that is open may be able to gain subjobs, or to close
    redo: bool = False  # a redo has been asked for
    signals: bool = False  # something that a job waits for has changed
    copies: bool = False  # the Replica Manager has work
    tripped: bool = False  # a campaign is to be held
    waiting: bool = False  # jobs joined a grid queue
    final: bool = False  # a job or a parent ended
    history: bool = False  # the history has new rows
    logs: bool = False  # a pilot answered a peek
    capacity: bool = False  # a pilot came or went, or jobs were taken out of a queue
    tokens: bool = False  # a token was revoked
    pilots: set[int] = field(default_factory=set)  # these have a command to fetch
    followed: set[int] = field(default_factory=set)  # more of these jobs' logs has come


class Notifier:
    def __init__(self) -> None:
        self._listeners: list[Callable[[Notification], object]] = []

    def subscribe(self, listener: Callable[[Notification], object]) -> None:
        """`listener` runs in the publisher's thread, so it must not block."""
        self._listeners.append(listener)

    def publish(self, notification: Notification) -> None:
        if notification != Notification():
            for listener in self._listeners:
                listener(notification)
