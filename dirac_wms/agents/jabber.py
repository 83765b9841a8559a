"""Shows the servers that this agent is up, and hears from them that there is work."""

import asyncio
import contextlib
import threading
from collections.abc import Callable, Iterator

from dirac_wms.jabber.link import Link, Party
from dirac_wms.jabber.settings import AgentAccount


class _Ear(Party):
    def __init__(self, account: AgentAccount, site: str, on_work: Callable[[], None]) -> None:
        self.link = Link(account, self, {account.server})
        self._server = account.server
        self._site = site
        self._on_work = on_work

    def connected(self) -> None:
        self.link.appear()
        self.link.appear_to(self._server, self._site)

    def signalled(self, sender: str, kind: str, text: str) -> None:
        if kind == "hello":
            self.link.appear_to(self._server, self._site)
        if kind in ("hello", "work"):
            self._on_work()


@contextlib.contextmanager
def present(account: AgentAccount, site: str, on_work: Callable[[], None]) -> Iterator[None]:
    """Stays connected in a thread of its own, which is where `on_work` is called."""
    loop = asyncio.new_event_loop()
    task = loop.create_task(_Ear(account, site, on_work).link.run())

    def run() -> None:
        with contextlib.suppress(asyncio.CancelledError):
            loop.run_until_complete(task)

    thread = threading.Thread(target=run, name="jabber", daemon=True)
    thread.start()
    try:
        yield
    finally:
        loop.call_soon_threadsafe(task.cancel)
        thread.join()
        loop.close()
