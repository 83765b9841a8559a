"""Tests of the systems that can't be installed, and are known from their documents and recorded output."""

import pytest

from tests.batch.documented.bench import Bench, stand_in


@pytest.fixture
def bench(kind, tmp_path):
    with stand_in(kind, tmp_path / "site") as site:
        yield Bench(kind, site, tmp_path)
