import asyncio
from types import SimpleNamespace

from dirac_wms.api.longpoll.sync import SyncHub
from dirac_wms.services.common.notifications import Notification
from dirac_wms.services.common.settings import ServerSettings


def test_news_that_comes_just_as_the_server_stops_doesnt_keep_it_running():
    async def stop_amid_news(turns):
        hub = SyncHub(SimpleNamespace(delays=None), ServerSettings())
        task = asyncio.create_task(hub.run())
        for _ in range(3):
            await asyncio.sleep(0)
        hub.hear(Notification(waiting=True))
        for _ in range(turns):
            await asyncio.sleep(0)
        task.cancel()
        for _ in range(20):
            await asyncio.sleep(0)
        return task.cancelled()

    assert [asyncio.run(stop_amid_news(turns)) for turns in range(4)] == [True] * 4
