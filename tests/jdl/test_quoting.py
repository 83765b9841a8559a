"""Arguments, checked against a real shell."""

import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dirac_wms import jdl
from dirac_wms.core.errors import JdlError
from dirac_wms.jdl.syntax.tree import literal, show

HOSTILE = [
    "$(touch ran)",
    "`touch ran`",
    "'; touch ran; '",
    '"; touch ran; "',
    "); touch ran; (",
    "a\ntouch ran",
    "> ran",
    "$HOME ${HOME} ~ * [a-z]* #c",
    "HOME",
    "a\\",
    "\\'\\\"",
    " two  words ",
    "%s %j {a,b} é",
    "",
]


def payload(arguments, value=None):
    parameters = "" if value is None else f"Parameters = {show(literal([value]))};"
    return jdl.parse(f"Executable = a; {parameters} Arguments = {show(literal(arguments))}").payload(0, 1)


def through_shell(line, folder):
    script = f'words() {{ for word; do printf "%s\\0" "$word"; done; }}; words {line}'
    result = subprocess.run(
        ["/bin/sh", "-c", script], cwd=folder, env={"V": "v", "HOME": "/h"}, capture_output=True, check=True
    )
    return result.stdout.decode().split("\0")[:-1]


@pytest.mark.parametrize(
    "line",
    ["", "a  b", "'a b' \"c d\" '' e\"\"f", r"a\ b \; \$V \'", r'"\$ \a \\ \" *"', "a#b x~ {a,b} 5% a=b"],
)
def test_words_and_quotes_start_no_shell(line, tmp_path):
    made = payload(line)
    assert (list(made.arguments), made.shell_arguments) == (through_shell(line, tmp_path), "")


@pytest.mark.parametrize(
    "line",
    ["$V", '"$V"', "*.txt", "a?", "[ab]", "> out", "a; b", "&& b", "~/x", "`b`", "a # it's", "$(b (c))"],
)
def test_anything_else_is_left_to_the_shell(line):
    assert (payload(line).arguments, payload(line).shell_arguments) == ((), line)


def test_a_wrapped_line_is_one_command(tmp_path):
    assert payload("a\n b \\\n c 'd\ne'").arguments == ("a", "b", "c", "d\ne")
    assert through_shell(payload("$V\n b").shell_arguments, tmp_path) == ["v", "b"]


@pytest.mark.parametrize("line", ["it's", '"a', "$(a", "a)"])
def test_an_open_quote_is_refused(line):
    with pytest.raises(JdlError, match=r"Arguments: .*use a list"):
        payload(line)


def test_a_list_gives_the_words_exactly():
    assert payload([*HOSTILE[:-2], ""]).arguments == (*HOSTILE[:-2], "")
    assert payload(["<%s>"], "a $b").arguments == ("<a $b>",)


@pytest.mark.parametrize("value", HOSTILE)
@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("%s", str.split),
        ("x%s#y", lambda value: f"x{value}#y".split()),
        ("'<%s>' '%s'", lambda value: [f"<{value}>", value]),
        ('"<%s>" "%s"', lambda value: [f"<{value}>", value]),
        (r'"$%s" "\%s" \%s', lambda value: [f"${value}", f"\\{value}", *value.split()]),
    ],
)
def test_a_value_is_the_same_text_with_and_without_a_shell(line, expected, value, tmp_path):
    assert list(payload(line, value).arguments) == expected(value)
    assert through_shell(payload(f"$V {line}", value).shell_arguments, tmp_path) == ["v", *expected(value)]
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("value", HOSTILE)
@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("\"$(printf '[%%s]' %s)\"", lambda value: "".join(f"[{word}]" for word in value.split() or [""])),
        ("\"$(printf '[%%s]' '%s' \"%s\")%s\"", lambda value: f"[{value}][{value}]{value}"),
        ('"$( (printf %%s "$(printf %%s "<%s>")") )"', lambda value: f"<{value}>"),
        ('"$V%s${V}%s$((1+1))%s`echo b`%s"', lambda value: f"v{value}v{value}2{value}b{value}"),
    ],
)
def test_a_value_is_text_within_expansions(line, expected, value, tmp_path):
    assert through_shell(payload(line, value).shell_arguments, tmp_path) == [expected(value)]
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "line",
    [
        "`echo %s`",
        "${U:-%s}",
        "$((%s + 0))",
        '"$(case a in a) echo %s;; esac)"',
        '"$(cat <<E\n%s\nE\n)"',
        "7 # '%s",
    ],
)
def test_where_quoting_is_uncertain_only_plain_values_pass(line, tmp_path):
    assert through_shell(payload(line, "7").shell_arguments, tmp_path) == ["7"]
    with pytest.raises(JdlError, match="can't be quoted safely"):
        payload(line, "$(touch ran)")


PIECES = ["%s", "'%s'", '"%s"', " ", "a", "''", '"b c"', "\\ ", "\\'", "a#", "'$V'"]


@settings(max_examples=150)
@given(st.lists(st.sampled_from(PIECES), max_size=6), st.text(" \t\n'\"\\$`*#~;a(", max_size=6))
def test_our_words_are_the_shells(tmp_path_factory, pieces, value):
    line = "".join(pieces)
    words = through_shell(payload(f"$V {line}", value).shell_arguments, tmp_path_factory.getbasetemp())
    assert words == ["v", *payload(line, value).arguments]
