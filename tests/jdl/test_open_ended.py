"""OpenEnded, and what contradicts it."""

import pytest

from dirac_wms import jdl
from dirac_wms.core.errors import JdlError

OPEN = 'Executable = "x"; OpenEnded = true;'
SPLIT = 'InputData = "/raw/*"; FilesPerJob = 2;'


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (OPEN + 'InputData = "/raw/*";', "OpenEnded needs a split by files"),
        (OPEN + "Parameters = 2;", "OpenEnded.*Parameters|Parameters.*OpenEnded"),
        (OPEN + SPLIT + "Parameters = 2;", "Parameters"),
        (OPEN + "Splittable = true; NbEvents = 4; EventsPerJob = 2;", "OpenEnded.*Splittable"),
        (OPEN + 'Type = "Collection"; Nodes = {[Arguments = "a"]};', "OpenEnded.*Nodes"),
        (OPEN + 'InputData = {"/raw/*", "/cal"}; FilesPerJob = 2;', "must be a pattern.*/cal"),
        (OPEN + SPLIT + 'OutputData = "o"; ReplaceOutput = true;', "OpenEnded.*ReplaceOutput"),
        (OPEN + SPLIT + "MaxWaitTime = 60;", "OpenEnded.*MaxWaitTime"),
        (OPEN + SPLIT + "MaxSubjobs = 1000001;", "MaxSubjobs"),
        ('Executable = "x"; GroupWaitTime = 5;' + SPLIT, "GroupWaitTime has no effect without OpenEnded"),
        ('Executable = "x"; MaxSubjobs = 5;' + SPLIT, "MaxSubjobs has no effect without OpenEnded"),
    ],
)
def test_a_contradiction_is_refused_by_name(text, cause):
    with pytest.raises(JdlError, match=cause):
        jdl.parse(text).require_no_refusal()


@pytest.mark.parametrize(
    ("more", "seconds"), [("", 600), ("GroupWaitTime = 0;", 0), ('GroupWaitTime = "2h";', 7200)]
)
def test_how_long_a_group_waits(more, seconds):
    assert jdl.parse(OPEN + SPLIT + more).file_split.wait_seconds == seconds


def test_stored_jdl_of_the_first_edition_is_not_open_ended():
    assert not jdl.parse(OPEN + SPLIT, edition=1).is_open_ended
