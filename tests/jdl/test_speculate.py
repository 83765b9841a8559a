"""Speculate is refused wherever two attempts could spoil each other's work."""

import pytest

from dirac_wms import jdl
from dirac_wms.core.errors import JdlError

TRUE = 'Executable = "/bin/true";'
SHARED = 'SharedFileSystem = "home";'


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "Speculate.*no siblings"),
        (f'Parameters = 2; {SHARED} WorkingDirectory = "/w/%s";', "WorkingDirectory.*Speculate"),
        (f'Parameters = 2; {SHARED} StdOutputPath = "/w/%s";', "StdOutputPath.*Speculate"),
        (f'Parameters = 2; {SHARED} StdErrorPath = "/w/%s";', "StdErrorPath.*Speculate"),
        (f"Parameters = 2; {SHARED}", "SharedFileSystem.*Speculate"),
        ('Parameters = 2; NodeGroups = {"2:ppn=4"};', "NodeGroups.*Speculate"),
        (f"Nodes = {{[], [{SHARED}]}};", "SharedFileSystem.*Speculate"),
        (f"Nodes = {{[], [Parameters = 2; {SHARED}]}};", "SharedFileSystem.*Speculate"),
        (f"Parameters = 2; Splittable = true; NbEvents = 4; EventsPerJob = 2; {SHARED}", "Shared.*Speculate"),
    ],
)
def test_it_is_refused_by_name(text, cause):
    with pytest.raises(JdlError, match=cause):
        jdl.parse(f"{TRUE} Speculate = true; {text}")
    assert not jdl.parse(f"{TRUE} Speculate = false; {text}").speculates


@pytest.mark.parametrize(
    "text", ["Parameters = 2;", "Nodes = {[], []};", 'InputData = "/a/*"; FilesPerJob = 2;']
)
def test_any_campaign_may_have_it(text):
    description = jdl.parse(f"{TRUE} Speculate = true; {text}")
    assert description.speculates and not description.refusals and not description.warnings


def test_a_node_can_t_have_its_own():
    with pytest.raises(JdlError, match="Speculate"):
        jdl.parse(f"{TRUE} Nodes = {{[], [Speculate = true]}};").require_no_refusal()
