"""A query gives what the ClassAd library gives, whichever way the database is searched."""

import random

import classad2
import pytest
import sqlalchemy as sa

from dirac_wms.core.errors import NotFound, NotPermitted, TooLarge
from dirac_wms.core.identity import Caller, Role
from dirac_wms.core.metadata import show_value
from dirac_wms.jdl.classads.metadata_query import MOST_LEVELS, MOST_TESTS
from dirac_wms.services.data import catalogue, file_search, replicas
from dirac_wms.services.data.metadata import index_ranges, search
from dirac_wms.services.data.metadata.rows import add_metadata
from tests.support.services import ANA, BOB, OPERATOR

EVE = Caller(Role.USER, "eve", "others")
KEYS = ("A", "Bb", "c_3")
NUMBERS = [0, 1, -1, 2, 1.0, 0.5, -2.5, 1e-300, 1.7976931348623157e308, True, False]
NUMBERS += [2**53, 2**53 + 1, float(2**53), 2**63 - 1, 2**63 - 2, float(2**63), 1 - 2**63]
TEXTS = [
    "",
    "a",
    "A",
    "a ",
    "ab",
    "aB",
    "_",
    "Z",
    "1",
    "é",
    "É",
    "ß",
    "ss",
    "%",
    "'\"\\",
    "\N{GRINNING FACE}",
]


def enter(world, files, owner=ANA):
    def add(ledger):
        new = [replicas.DataFile(0, name, owner.owner, owner.group, 1, "0" * 64) for name in files]
        replicas.add_files(ledger, [replicas.Arrival(file, "server", "nowhere") for file in new])
        for file in new:
            add_metadata(ledger.tx, [file.id], files[file.name])

    world.wms.db.change(add)


def matches(world, where, pattern="/", caller=ANA, warnings=None):
    names, after = [], ""
    while True:
        page = world.wms.catalogue.records(
            caller, pattern, after, where, ([] if warnings is None else warnings).append
        )
        names += [record["Name"] for record in page["items"]]
        if not (after := page["next"]):
            return names


def some_query(dice, depth):
    def constant():
        return show_value(dice.choice(dice.choice((NUMBERS, NUMBERS, TEXTS))))

    key = dice.choice((str, str.lower, str.upper))(dice.choice(KEYS))
    if depth and dice.random() < 0.75:
        parts = [some_query(dice, depth - 1) for _ in range(dice.randint(2, 3))]
        text = dice.choice((" && ", " || ")).join(parts)
    else:
        sign = dice.choice(("==", "!=", "<", "<=", ">", ">=", "=?=", "=!="))
        members = ", ".join(constant() for _ in range(dice.randint(0, 5)))
        comparisons = [f"{key} {sign} {constant()}", f"{constant()} {sign} {key}"]
        others = [f"member({key}, {{{members}}})"] * 2 + [key, f"isUndefined({key})", f"{key} isnt undefined"]
        text = dice.choice(comparisons * 4 + others)
    return dice.choice(("({})", "({})", "!({})")).format(text)


def by_the_library(ads, where):
    expression = classad2.ExprTree(f"ifThenElse({where}, true, false) =?= true")
    return sorted(name for name, ad in ads.items() if expression.eval(ad))


@pytest.mark.parametrize(("way", "count"), [("names", 60), ("indexes", 20)])
def test_queries_agree_with_the_classad_library(world, monkeypatch, way, count):
    dice = random.Random(way)
    files = {
        f"/d/{dice.random()}": {key: dice.choice(NUMBERS + TEXTS) for key in KEYS if dice.random() < 0.8}
        for _ in range(120)
    }
    enter(world, files)
    ads = {name: classad2.ClassAd(metadata) for name, metadata in files.items()}
    if way == "indexes":
        monkeypatch.setattr(file_search, "_WINDOW", 30)
        monkeypatch.setattr(search, "_WINDOW", 30)
        monkeypatch.setattr(search, "_INDEX_TURNS", 10**9)
    sizes = set()
    for where in [some_query(dice, dice.randint(0, 2)) for _ in range(count)]:
        expected = by_the_library(ads, where)
        found = matches(world, where)
        assert found == expected, (where, [files[name] for name in {*found} ^ {*expected}])
        sizes.add(len(expected))
    assert len(sizes) > 10


def test_the_largest_queries_run(world):
    files = {f"/d/{n}": {"A": n} for n in range(4)}
    enter(world, files)
    ads, deep = {name: classad2.ClassAd(each) for name, each in files.items()}, 'member(A, {1, 2.0, "x"})'
    for level in range(MOST_LEVELS):
        deep = f"A > 0 && ({deep})" if (MOST_LEVELS - level) % 2 == 0 else f"A == 3 || ({deep})"
    wide = " || ".join(f"A == {n + 2}" for n in range(MOST_TESTS))
    for where in (deep, wide, f"member(A, {{{', '.join(map(str, range(2, 1002)))}}})"):
        assert matches(world, where) == by_the_library(ads, where) != []


@pytest.mark.same_sql
@pytest.mark.parametrize(
    "where",
    ["Run == 250", 'Run >= 250 && Quality == "ok" && Run < 251', "Run == 250 || Run > 1000", "Rare"],
)
def test_a_selective_query_reads_few_of_the_names(world, monkeypatch, where):
    rare = {250: {"Rare": True}}
    enter(world, {f"/d/{n:03}": {"Run": n, "Quality": "OK", **rare.get(n, {})} for n in range(300)})
    monkeypatch.setattr(file_search, "_WINDOW", 3)
    statements = []
    sa.event.listen(world.database.engine, "before_cursor_execute", lambda *call: statements.append(call[2]))
    assert matches(world, where) == ["/d/250"]
    # Each of a hundred windows of names would take one.
    assert sum("ORDER BY catalogue.name" in each and "catalogue.job_id" in each for each in statements) < 12


def test_pages_lose_and_repeat_nothing_when_the_index_takes_over(world, monkeypatch):
    order = random.Random(1).sample(range(60), 60)
    enter(world, {f"/d/{n:02}/{base}": {"Odd": n % 2} for n in order for base in "xy"})
    for module, name, value in (
        (catalogue, "_FILES_A_PAGE", 7),
        (file_search, "_WINDOW", 5),
        (search, "_WINDOW", 25),
        (search, "_INDEX_TURNS", 10),
        (index_ranges, "_COUNTED", (2, 100)),
    ):
        monkeypatch.setattr(module, name, value)
    assert matches(world, "Odd == 1", "/d/*/x") == [f"/d/{n:02}/x" for n in range(1, 60, 2)]


def test_a_query_that_takes_too_long_is_refused(world, monkeypatch):
    enter(world, {f"/d/{n}": {"A": n} for n in range(30)})
    monkeypatch.setattr(file_search, "_WINDOW", 3)
    monkeypatch.setattr(catalogue, "_MOST_QUERY_COST", 5000)
    with pytest.raises(TooLarge, match="narrow the pattern"):
        matches(world, "isUndefined(A)")


def test_a_key_that_no_file_under_the_pattern_has_is_reported_with_a_near_miss(world):
    enter(world, {"/d/a": {"Quality": "OK"}, "/e/a": {"Run": 1}})
    warnings = []
    assert matches(world, 'Qualty == "OK"', "/d", warnings=warnings) == []
    assert matches(world, "isUndefined(Run)", "/d/a", warnings=warnings) == ["/d/a"]
    assert matches(world, 'quality == "OK"', "/d", warnings=warnings) == ["/d/a"]
    assert warnings == [
        "no file in /d has the metadata key Qualty (did you mean Quality?)",
        "no file in /d/a has the metadata key Run",
    ]
    with pytest.raises(NotFound, match="no file that matches /f"):
        matches(world, "Run == 1", "/f")


def test_a_query_reveals_no_file_or_key_of_another_group(world):
    enter(world, {"/d/a": {"Run": 1}})
    enter(world, {"/d/b": {"Run": 1, "Secret": 1}}, EVE)
    warnings = []
    assert matches(world, "Run == 1", caller=BOB) == ["/d/a"]
    assert matches(world, "Run == 1", caller=OPERATOR) == ["/d/a", "/d/b"]
    for key in ("Secret", "Secrt"):
        assert matches(world, f"{key} == 1", warnings=warnings) == []
        assert warnings.pop() == f"no file in / has the metadata key {key}"
    for where in ("Secret == 1", "Secret == 2"):
        with pytest.raises(NotPermitted, match="another group"):
            matches(world, where, "/d/b")
