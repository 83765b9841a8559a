import subprocess

import pytest

from dirac_wms.pilot.host import procfs


@pytest.mark.parametrize("lists_children", sorted({procfs._LISTS_CHILDREN, False}))
def test_descendants_are_found_with_and_without_the_kernels_lists(lists_children, monkeypatch, tmp_path):
    monkeypatch.setattr(procfs, "_LISTS_CHILDREN", lists_children)
    # A name like this one shifts the fields of a carelessly read /proc/PID/stat.
    (tmp_path / "a) Z 1 (b").symlink_to("/bin/sh")
    command = [tmp_path / "a) Z 1 (b", "-c", "sh -c 'echo $$; read line'; true"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        grandchild = int(child.stdout.readline())
        assert child.pid in procfs.own_children()
        assert procfs.with_descendants([child.pid]) == [child.pid, grandchild]
        assert procfs.status(child.pid).alive
        child.stdin.close()
    assert procfs.status(child.pid) is None
