"""The plainest match maker: one connection takes one job a transaction, with no HTTP, attempt or history."""

import itertools
import time

import pymysql
import sqlalchemy as sa

_OLDEST = (
    "SELECT id FROM jobs FORCE INDEX (jobs_by_state) WHERE state = 'Waiting' AND queue_id = %s"
    " ORDER BY id LIMIT 1 FOR UPDATE SKIP LOCKED"
)


def claims_a_second(database_url: str, seconds: float) -> float:
    """It leaves the Job DB's counts wrong, so no server may use the database afterwards."""
    url = sa.make_url(database_url)
    with pymysql.connect(**url.translate_connect_args(username="user")) as connection:
        cursor = connection.cursor()
        cursor.execute("SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED")
        cursor.execute("SELECT id FROM queues WHERE waiting > 0")
        queues, claimed, started = itertools.cycle(cursor.fetchall()), 0, time.perf_counter()
        while time.perf_counter() - started < seconds:
            cursor.execute(_OLDEST, next(queues))
            if job := cursor.fetchone():
                claimed += cursor.execute("UPDATE jobs SET state = 'Queued' WHERE id = %s", job)
            connection.commit()
        return claimed / (time.perf_counter() - started)
