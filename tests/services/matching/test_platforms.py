import platform

import pytest

from dirac_wms.pilot.common.config import PilotConfig
from dirac_wms.pilot.host import node
from tests.support.services import ANA, TRUE

pytestmark = pytest.mark.same_sql

EL7, EL9 = "Linux_x86_64_glibc-2.17", "Linux_x86_64_glibc-2.34"


@pytest.mark.parametrize(
    ("wanted", "declared", "measured", "runs"),
    [
        ("AnyPlatform", "EL9", EL9, True),
        ("ANY", "", "", True),
        (EL7, "Linux_x86_64", EL9, True),
        (EL9, "Linux_x86_64", EL7, False),
        ("Linux_x86_64_glibc-2.5", "Linux_x86_64", EL7, True),
        (EL7, "EL9", EL9, True),
        ("Linux_x86_64", "EL9", EL9, True),
        ("Linux_x86_64", EL9, "", True),
        (EL7, "Linux_x86_64", "", True),
        (EL9, EL7, EL9, False),
        (EL7, "Linux_x86_64", "Linux_aarch64_glibc-2.34", False),
        ("Linux_arm64", "Linux_aarch64", "", True),
        (EL7, "Linux_x86_64", "Linux_x86_64_other", False),
        ("Darwin_x86_64_10.15", "Linux_x86_64", EL9, False),
        ("EL9", "Linux_x86_64", EL9, False),
    ],
)
def test_a_job_runs_where_its_platform_can(world, wanted, declared, measured, runs):
    pilot = world.pilot(platform=declared, node={"attributes": {"System": measured} if measured else {}})
    pilot.sync(free=False)
    job = world.submit(TRUE + f'Platform = "{wanted}";')
    assert (world.wms.why.job(ANA, job)["Causes"][0]["Kind"] != "platform") == runs
    assert bool(pilot.take()) == runs


def test_a_pilot_is_sent_to_find_out_what_a_named_platform_is(world):
    world.pilot(platform="EL9")
    job = world.submit(TRUE + f'Platform = "{EL7}";')
    assert world.wms.why.job(ANA, job)["Causes"][0]["Kind"] == "scout"


def test_a_container_needs_only_the_machine(world):
    pilot = world.pilot(node={"attributes": {"System": EL7, "HasApptainer": True}})
    job = world.submit(TRUE + f'Platform = "{EL9}"; Container = "/a.sif";')
    assert pilot.take() == [job]


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="this machine has no glibc")
def test_a_pilot_names_its_system_as_python_sees_it(tmp_path):
    config = PilotConfig("", "", "", "")
    seen = node.describe(config, str(tmp_path))["attributes"]["System"]
    assert seen == "_".join((platform.system(), platform.machine(), "-".join(platform.libc_ver())))
