"""What servers and agents tell each other through a real Prosody, in one process."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import msgspec
import pytest

from dirac_wms.agents import agent
from dirac_wms.agents.main import load_settings, run_agent
from dirac_wms.jabber.settings import ServerAccount
from dirac_wms.services.common.notifications import Notification, Notifier
from dirac_wms.services.jabber.presence import Presence
from dirac_wms.wire.endpoint import Endpoint
from tests.pilot.scripted import ScriptedServer
from tests.support.cluster import PATIENCE_SECONDS, setting, until
from tests.support.prosody import Person, Prosody

Bridge = pytest.importorskip("dirac_wms.server.jabber").Bridge
pytestmark = pytest.mark.server


@pytest.fixture(scope="module")
def prosody():
    with Prosody("wms", "north", "eve") as made:
        yield made


@pytest.fixture
def servers(prosody):
    """Two that have found each other. Each has in `heard` what its notifier has published."""
    settings = prosody.account("wms", agents={"north@localhost": ["north"], "south@localhost": ["south"]})
    account, loop = msgspec.convert(settings, ServerAccount), asyncio.new_event_loop()
    made = [
        SimpleNamespace(notifier=Notifier(), presence=Presence(account), notices=SimpleNamespace(), heard=[])
        for _ in range(2)
    ]
    for wms in made:
        wms.notifier.subscribe(wms.heard.append)
        wms.loop, wms.bridge = loop, Bridge(wms, account, loop)
    tasks = [loop.create_task(wms.bridge.run()) for wms in made]
    thread = threading.Thread(target=loop.run_until_complete, args=(asyncio.wait(tasks),), daemon=True)
    thread.start()
    until(lambda: all(len(wms.bridge._servers) == 1 for wms in made), "the servers to meet")
    yield made
    for task in tasks:
        loop.call_soon_threadsafe(task.cancel)
    thread.join()
    loop.close()


def has(wms, field, number):
    return any(number in getattr(news, field) for news in wms.heard)


def test_news_crosses_coalesced_and_does_not_come_back(servers):
    a, b = servers

    def burst():
        for pilot in range(1, 301):
            a.notifier.publish(Notification(pilots={pilot}, due=pilot == 7))

    a.loop.call_soon_threadsafe(burst)
    until(lambda: has(b, "pilots", 300), "the news")
    (news,) = (news for news in b.heard if news.pilots)
    assert (news.pilots, news.due, news.splitting) == (set(range(1, 301)), True, False)
    b.notifier.publish(Notification(followed={1}))
    until(lambda: has(a, "followed", 1), "the reply")
    assert sum(bool(news.pilots) for news in a.heard) == 300


def test_news_and_presence_count_only_from_the_configured_accounts(prosody, servers):
    a, _ = servers
    signal = "<signal xmlns='urn:dirac-wms:1' kind='{}'>{}</signal>"
    news = f"<message to='{a.bridge._link.address}' type='headline'>{{}}</message>"
    with Person(prosody, "eve") as eve, Person(prosody, "north") as north, Person(prosody, "wms") as third:
        for person in (eve, north):
            person.send(news.format(signal.format("news", '{"pilots": [1]}')))
            person.send(f"<presence to='wms@localhost'>{signal.format('site', 'south')}</presence>")
        third.send(news.format(signal.format("news", "[")))
        third.send(news.format(signal.format("news", '{"pilots": [2], "of_a_later_release": true}')))
        until(lambda: has(a, "pilots", 2), "the true news")
        assert not has(a, "pilots", 1)
        assert [a.presence.of(site) for site in ("south", "west")] == ["offline", ""]


def test_an_agent_is_seen_and_leaves_a_dead_call_when_jobs_are_queued(
    prosody, servers, tmp_path, monkeypatch
):
    monkeypatch.setattr(agent, "_HOLD_SECONDS", 10 * PATIENCE_SECONDS)
    (a, b), polls, stop = servers, [], threading.Event()

    def answer_only_the_first(request):
        if request.path.endswith("/startAgent"):
            request.answer({"exchanged": False, "person": ""})
            return True
        polls.append(request.path)
        if len(polls) > 1:
            stop.wait()
        else:
            request.answer({})
        return True

    jabber = setting("jabber", prosody.account("north", server="wms@localhost"))
    with ScriptedServer() as server, ThreadPoolExecutor(1) as thread:
        server.intercept = answer_only_the_first
        settings = load_settings(None, [jabber], "north", None, 1)
        running = thread.submit(run_agent, Endpoint(server.url, "agent"), settings, tmp_path, stop)
        try:
            until(lambda: a.presence.of("north") == b.presence.of("north") == "online", "its presence")
            until(lambda: len(polls) == 2, "the held call")
            a.notifier.publish(Notification(waiting=True))
            until(lambda: len(polls) == 3, "a new call")
        finally:
            stop.set()
        running.result()
    assert set(polls) == {"/api/v1/pollDemand"}
    until(lambda: a.presence.of("north") == "offline", "it to leave")
