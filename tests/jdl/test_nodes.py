"""Collections and DAGs."""

import pytest

from dirac_wms import jdl
from dirac_wms.core.errors import JdlError
from dirac_wms.core.spec import NodeOutput, Retries


def dag(nodes, rest=""):
    return jdl.parse(f'Type = "DAG"; Executable = "step.sh"; Nodes = [{nodes}]; {rest}')


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    return folder / next(iter(files))


def test_a_node_inherits_what_it_does_not_set():
    description = jdl.parse(
        """Type = "Collection"; Executable = a; Memory = 5; Site = s; Limit = 1;
        Requirements = other.A > Limit;
        DefaultNodeRetryCount = 3; max_nodes_running = 2; JobGroup = g;
        Nodes = {[NodeName = first], [Executable = b; MaxRAM = 6; Site = ""; Limit = 2; RetryCount = 1]}"""
    )
    assert (description.kind, description.count, description.dialect) == ("collection", 2, "glite")
    assert (description.node_names, description.edges, description.max_running) == (
        ("first", "Node_1"),
        (),
        2,
    )
    one, two = description.needs(0), description.needs(1)
    assert (one.memory_mb, one.sites, one.attributes) == (5, ("s",), (("Limit", "1"),))
    assert (two.memory_mb, two.sites, two.attributes) == (6, (), (("Limit", "2"),))
    assert [description.payload(index, 1).executable for index in (0, 1)] == ["a", "b"]
    assert [description.retries(index) for index in (0, 1)] == [Retries(3), Retries(1)]
    assert description.label(0, 1) == ("first", "g", "User")
    assert not {"Type", "Nodes", "MaxRunning"} & description.attributes(0).keys()


@pytest.mark.parametrize(
    ("inside", "beside", "edges"),
    [
        ("", "Dependencies = {{a, {b, c}}}", ((0, 1), (0, 2))),
        ('dependencies = {{{A, "b"}, c}, {a, c}}', "", ((0, 2), (1, 2))),
        ("Dependencies = {{b, a}}", "Dependencies = {c, b}", ((1, 0), (2, 1))),
        ("", "Dependencies = {}", ()),
    ],
)
def test_dependencies(inside, beside, edges):
    description = dag(
        f"a = [description = []]; b = [description = []]; c = [description = []]; {inside}", beside
    )
    assert (description.kind, description.node_names, description.edges) == ("dag", ("a", "b", "c"), edges)


def test_references():
    description = dag(
        """a = [description = [OutputSandbox = {x, y}; Arguments = "1 2"]];
        b = [description = [
            InputSandbox = {root.InputSandbox, own, root.nodes.a.description.OutputSandbox[1]};
            Arguments = root.nodes.a.description.Arguments;
            Requirements = root.Requirements && other.B]];
        c = [description = [InputSandbox = {root.InputSandbox[1],
            root.nodes.b.description.OutputSandbox}]]""",
        "InputSandbox = {p, q}; OutputSandbox = z; Requirements = other.A || other.C",
    )
    b, c = description.payload(1, 9), description.payload(2, 9)
    assert (b.input_sandbox, b.node_inputs, b.arguments) == (
        ("p", "q", "own"),
        (NodeOutput(0, "y"),),
        ("1", "2"),
    )
    assert (c.input_sandbox, c.node_inputs) == (("q",), (NodeOutput(1, "z"),))
    assert description.edges == ((0, 1), (1, 2))
    assert description.needs(1).requirements == "(other.A || other.C) && other.B"
    assert description.attributes(2)["InputSandbox"] == ["q", "z"]


@pytest.mark.parametrize(
    ("nodes", "cause"),
    [
        ("z = []; a = []; b = []; c = []; Dependencies = {{a, b}, {b, c}, {c, {a, z}}}", "a -> b -> c -> a$"),
        ("a = [OutputSandbox = o; InputSandbox = root.nodes.a.description.OutputSandbox]", "cycle: a -> a$"),
        ("a = []; Dependencies = {{a, b}}", "no node named 'b'"),
        ("a = []; Dependencies = {{a, a, a}}", "expected a pair"),
        ("a = [InputSandbox = root.InputSandbox]", "is not set"),
        ("a = [InputSandbox = root.nodes.x.description.OutputSandbox]", "no node named 'x'"),
        ("a = [OutputSandbox = o]; b = [InputSandbox = root.nodes.a.OutputSandbox[1]]", "1 items"),
        ("a = [X = root.nodes.b.X]; b = [X = root.nodes.a.X]", "refer to that directly"),
        ("a = [MaxRunning = 2]", "only at the top of a file"),
        ("a = [Priority = 99]", "Priority"),
        ('a = [Executable = ""]', "it is empty"),
        ("a = 1", "must be a record"),
        ("", "makes no subjobs"),
    ],
)
def test_refusals(nodes, cause):
    with pytest.raises(JdlError, match=cause):
        dag(nodes)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("Type = DAG; Executable = a", "needs Nodes"),
        ("Nodes = {[Executable = a], [JobName = b]}", "Node_1 has no Executable"),
        ("Executable = a; Nodes = {[NodeName = a], [NodeName = A]}", "two nodes are named"),
    ],
)
def test_refusals_of_the_root(text, cause):
    with pytest.raises(JdlError, match=cause):
        jdl.parse(text)


def test_a_long_chain_needs_no_recursion():
    nodes = "".join(f"n{index} = [];" for index in range(3000))
    chain = ",".join(f"{{n{index}, n{index + 1}}}" for index in range(2999))
    assert len(dag(nodes, f"Dependencies = {{{chain}}}").edges) == 2999
    with pytest.raises(JdlError, match=r"n0 -> n1 -> .* \.\.\. -> n2999 -> n0$"):
        dag(nodes, f"Dependencies = {{{chain}, {{n2999, n0}}}}")


def test_nodes_that_would_share_a_name_get_a_subfolder():
    shared = dag('a = []; b = []; c = [OutputPath = "/c"]', 'OutputPath = "/g"; OutputData = o')
    assert [shared.payload(index, 9).output_subfolder for index in range(3)] == ["a", "b", ""]
    apart = dag("a = []; b = [OutputData = p]", 'OutputPath = "/g"; OutputData = o')
    assert apart.payload(1, 9).output_path == "/g"


def test_node_files_are_inlined(tmp_path):
    files = {
        "dag.jdl": """Type = "DAG"; Executable = "step.sh"; InputSandbox = shared;
            Nodes = [a = [file = "a.jdl"]; b = [file = "sub/b.jdl"; node_retry_count = 2]];
            Dependencies = {{a, b}};""",
        "a.jdl": '[Arguments = "a"]',
        "sub/b.jdl": "InputSandbox = {own, root.InputSandbox}; Rank = - other.A",
    }
    loaded = jdl.load(write(tmp_path, files))
    for description in loaded, jdl.parse(loaded.text, dialect=loaded.dialect):
        assert (description.edges, description.retries(1).payload) == (((0, 1),), 2)
        assert (description.payload(0, 1).arguments, description.needs(1).rank) == (("a",), "-other.A")
        assert [description.payload(index, 1).folder for index in (0, 1)] == ["", "sub"]
        assert set(description.local_inputs()) == {
            ("shared", "shared", "", False),
            ("step.sh", "step.sh", "", True),
            (jdl.input_key("sub", "own"), "own", "sub", False),
            (jdl.input_key("sub", "shared"), "shared", "", False),
            (jdl.input_key("sub", "step.sh"), "step.sh", "", True),
        }


def test_text_never_reads_a_file(tmp_path):
    path = write(tmp_path, {"a.jdl": "Executable = a"})
    with pytest.raises(JdlError, match="no file can be read here"):
        dag(f'a = [file = "{path}"]')


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Executable = a;\nPriority = 99", r"/a.jdl:2:12: Priority"),
        ('file = "absent.jdl"', r"/a.jdl:1:8: file: can't read .*absent.jdl"),
        ('file = "./a.jdl"', "name each other: .*a.jdl -> .*a.jdl"),
        ('file = "top.jdl"', "name each other: .*top.jdl -> .*a.jdl -> .*top.jdl"),
        ('Nodes = {[file = "a.jdl"]}', "only at the top of a file"),
    ],
)
def test_a_fault_in_a_node_file_names_that_file(tmp_path, text, message):
    with pytest.raises(JdlError, match=message):
        jdl.load(write(tmp_path, {"top.jdl": 'Nodes = {[file = "a.jdl"]}', "a.jdl": text}))
