import stat

import pytest

import cavetrio
from tests.support import snippet, write_files


@pytest.fixture(scope="module")
def top(tmp_path_factory):
    return write_files(tmp_path_factory.mktemp("modes"), {"read/folder/file": "", "write/folder/file": ""})


@pytest.fixture(scope="module")
def box(top, snippet_entry):
    policy = {"filesystem": {"read": [f"{top}/read"], "write": [f"{top}/write"]}}
    with cavetrio.open_sandbox_sync(snippet_entry, policy=policy) as box:
        yield box


@pytest.mark.parametrize(
    "way",
    [
        "os.chmod(path, 0o2750)",
        "os.chdir(os.path.dirname(path)); os.chmod(os.path.basename(path), 0o2750)",
        "os.chmod(os.path.basename(path), 0o2750, dir_fd=os.open(os.path.dirname(path), os.O_RDONLY))",
        "os.fchmod(os.open(path, os.O_RDONLY), 0o2750)",
        "os.chmod(f'/proc/self/fd/{os.open(path, os.O_PATH)}', 0o2750)",
        "os.symlink(path, 'link'); os.chmod('link', 0o2750)",
    ],
)
def test_only_a_writable_folder_gets_the_set_group_id_bit(box, top, way):
    paths = [top / name for name in ("write/folder", "write/folder/file", "read/folder", "read/folder/file")]
    code = f"import contextlib, os\nwith contextlib.suppress(OSError): {way}"
    for path in paths:
        path.chmod(0o700)
        snippet(box, code, given={"path": str(path)})
    assert [stat.S_IMODE(path.stat().st_mode) for path in paths] == [0o2750, 0o750, 0o700, 0o700]
