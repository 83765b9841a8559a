def tally(final=False, **counts):
    return {"final": final, "counts": counts, "parents": []}


def test_wait_holds_its_calls_longer_while_nothing_changes(server, client, heard):
    heard.refresh_seconds = 8
    server.replies = [*[tally(Waiting=1)] * 5, tally(Running=1), tally(True, Outputready=1)]
    assert [progress["final"] for progress in client.watch(7)] == [False] * 6 + [True]
    assert [asked["timeoutSeconds"] for _, asked in server.requests] == [0, 8, 16, 32, 60, 60, 8]
    assert {asked["progressSeconds"] for _, asked in server.requests} == {8}
