"""After a mend, the last stage's result is what the mended programs give in one go."""

import pytest

from dirac_wms.core.errors import BadInput
from dirac_wms.services.control.service import Kill, Reschedule
from tests.services.redo.test_mending import mend, program, run
from tests.support.archive import DAY, jump, live_ids
from tests.support.catalogue import listed
from tests.support.production import Farm, outdated, stage
from tests.support.services import ANA, select

pytestmark = pytest.mark.same_sql


class Marking(Farm):
    """Each job puts its arguments around what it has read."""

    def files(self, job):
        words = "".join(self.pilot.attempt(job)["arguments"]).encode()
        return {name: words + b"(%s)" % text for name, text in super().files(job).items()}


def chain(more=""):
    return [
        stage("/raw/*", "/a", 1, f'Arguments = "a"; {more}'),
        stage("/a/**", "/b", 2, f'Arguments = "b"; {more}'),
        stage("/b/**", "/c", more='Arguments = "c";'),
    ]


def mended(jdl):
    return jdl.replace('Arguments = "a"', 'Arguments = "A"').replace('Arguments = "b"', 'Arguments = "B"')


@pytest.mark.parametrize(
    ("which", "result"), [(0, "c(b(A(1)A(2))b(A(3)A(4)))"), (1, "c(B(a(1)a(2))B(a(3)a(4)))")]
)
def test_an_open_production_that_is_mended_half_way(world, which, result):
    stages, farm = chain("OpenEnded = true;"), Marking(world)
    ids = [world.submit(jdl) for jdl in stages]
    for number in "123":
        world.put(f"/raw/{number}", number.encode())
    assert len(farm.run()) == 4
    with pytest.raises(BadInput, match="OpenEnded is left out"):
        mend(world, mended(chain()[which]), job=ids[which])
    assert mend(world, mended(stages[which]), job=ids[which])["Done"]
    world.put("/raw/4", b"4")
    farm.run()
    world.wms.close_campaigns(select(*ids[:2], caller=ANA), False)
    farm.run()
    assert farm.result("/c/o") == result


def test_archived_stages_come_back_and_are_redone(world):
    for number in "12":
        world.put(f"/raw/{number}", number.encode())
    ids, farm = [world.submit(jdl) for jdl in chain()], Marking(world)
    farm.run()
    jump(world, 8 * DAY)
    assert (live_ids(world), farm.result("/c/o")) == ([], "c(b(a(1)a(2)))")
    assert mend(world, mended(chain()[0]), job=ids[0])["NotRedone"] == []
    assert len(Marking(world).run()) == 4
    assert (farm.result("/c/o"), len(listed(world))) == ("c(b(A(1)A(2)))", 6)


def test_an_old_result_that_the_new_version_fails_to_make_reaches_no_later_stage(world):
    world.put("/raw/1", b"1")
    first, last = stage("/raw/1", "/a", more='Arguments = "a";'), stage("/a/o", "/c")
    ids, farm = [world.submit(first), world.submit(last)], Marking(world)
    farm.run()
    mend(world, mended(first), job=ids[0])
    assert farm.run(failing=ids) == ids[:1]
    assert world.state(ids[1]) == "Failed"
    mend(world, first, "failed", job=ids[0])
    assert (farm.run(), farm.result("/c/o")) == (ids, "(a(1))")


def test_each_value_of_a_combined_campaign_is_merged_again(world):
    rest = 'Parameters = {"mu", "tau"}; Splittable = true; NbEvents = 2; EventsPerJob = 1;'
    world.submit(program("old %s", rest))
    run(world)
    with pytest.raises(BadInput, match="NbEvents differs"):
        mend(world, program("new %s", rest.replace("2", "3")))
    mend(world, program("new %s", rest))
    assert run(world) == {2: "new mu", 3: "new mu", 4: "new tau", 5: "new tau", 6: "", 7: ""}


def test_a_split_node_is_mended_by_itself(world):
    def dag(word, count=2):
        nodes = (
            f'a = [Parameters = 2]; b = [Parameters = {count}; Arguments = "{word}"]; c = [Arguments = "c"]'
        )
        return f'Executable = "/bin/run"; Nodes = [{nodes}];' + "Dependencies = {{a, b}, {b, c}};"

    world.submit(dag("old"))
    run(world)
    with pytest.raises(BadInput, match="Parameters differs"):
        mend(world, dag("new", 3))
    mend(world, dag("new"))
    assert list(run(world).items()) == [(4, "new"), (5, "new"), (6, "c")]


def open_stages(world):
    stages, farm = chain("OpenEnded = true;")[:2], Marking(world)
    ids = [world.submit(jdl) for jdl in stages]
    for number in "12":
        world.put(f"/raw/{number}", number.encode())
    farm.run()
    return stages, ids, farm


def test_a_mend_of_the_stage_before_does_not_open_a_killed_campaign_again(world):
    stages, (first, second), farm = open_stages(world)
    world.command(Kill, second)
    mend(world, mended(stages[0]), job=first)
    for number in "34":
        world.put(f"/raw/{number}", number.encode())
    assert len(farm.run()) == 4
    assert (world.state(second), outdated(world)) == ("Killed", ["/b/1/o/o"])
    world.command(Reschedule, second)
    farm.run()
    assert [farm.result(name) for name in listed(world, "/b")] == ["b(A(1)A(2))", "b(A(3)A(4))"]


def test_why_advises_no_close_to_a_job_that_waits_for_a_mended_result(world):
    stages, (first, second), _ = open_stages(world)
    mend(world, mended(stages[0]), job=first)
    (cause,) = world.wms.why.job(ANA, second + 1)["Causes"]
    assert cause["Command"] == f"dirac-wms why {first}"
