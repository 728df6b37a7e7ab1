import cavetrio
from tests.support import snippet, write_files


def test_granting_one_file_keeps_the_defaults_and_hides_its_sibling(snippet_entry, tmp_path):
    write_files(tmp_path, {"granted.txt": "yes", "sibling.txt": "no"})
    policy = {"filesystem": {"read": [str(tmp_path / "granted.txt")]}}
    script = 'cat "$0/granted.txt" >copy && cat copy "$0/sibling.txt"'
    with cavetrio.open_sandbox_sync(snippet_entry, policy=policy) as box:
        result = box.run(["sh", "-c", script, str(tmp_path)])
        assert (result.stdout, result.exit_code) == (b"yes", 1)
        code = "import os, pwd, sqlite3, tempfile; result = pwd.getpwuid(os.getuid()) and tempfile.mkdtemp()"
        assert snippet(box, code).value
