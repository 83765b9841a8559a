import pytest

_NEEDED = {
    *("splitter", "optimizer", "dependency checker", "lease keeper", "speculator"),
    *("queue assigner", "file intake", "redo", "mender"),
}


@pytest.fixture
def world(world):
    """These tests pass much time, in which the other duties would only cost some."""
    world.all_duties = world.wms.duties
    world.wms.duties = [duty for duty in world.all_duties if duty.name in _NEEDED]
    return world
