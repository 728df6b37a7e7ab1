"""An exposed secret is masked only where it is not there by chance, and the result says where."""

import base64
import gzip
import json
import os
import subprocess

import pytest

import cavetrio
from tests.support import cli, snippet

EXPOSED = {"credentials": {"KEY": {"expose": True}}}
TWO = {"credentials": {"KEY": {"expose": True}, "OTHER": {"expose": True}}}
KEY, OTHER = "sk-4f9a07c1d2e8", "sk-b3650e7d91ac"
MASK = "*" * len(KEY)


@pytest.mark.parametrize(
    "short", ["test", "postgres", "20240101", "a1-b2", "test-user", "my_password", "admin123", "2024-01-01"]
)
async def test_a_short_secret_leaves_values_and_files_alone(snippet_entry, short):
    code = """
        import os
        key = os.environ["KEY"]
        with open(key, "w") as file:
            file.write(f"la{key} {key}")
        print(f"la{key} {key}s")
        result = {key: [f"la{key}", key]}
    """
    async with cavetrio.open_sandbox(snippet_entry, policy=EXPOSED, secrets={"KEY": short}) as box:
        result = await snippet(box, code)
    assert result.value == {short: [f"la{short}", short]}
    assert result.files == {short: f"la{short} {short}".encode()}
    assert (result.stdout, result.masked) == (f"la{short} {short}s\n".encode(), ())


async def test_a_short_secret_is_masked_as_a_word_in_output_and_errors(snippet_entry):
    code = """
        import sys
        print("latest: db://me:test@db", flush=True)
        print("test", end="", file=sys.stderr, flush=True)
        raise ValueError("the latest password is 'test'")
    """
    async with cavetrio.open_sandbox(snippet_entry, policy=EXPOSED, secrets={"KEY": "test"}) as box:
        with pytest.raises(cavetrio.ToolFailed, match=r"the latest password is '\*\*\*\*'") as caught:
            await snippet(box, code)
        packed = await box.run(["gzip", "-c", "test"], files={"test": b"a test"})
    result = caught.value.result
    assert "'test'" not in caught.value.traceback
    assert (result.stdout, result.stderr[:4]) == (b"latest: db://me:****@db\n", b"****")
    assert sorted(result.masked) == ["error", "stderr", "stdout"]
    assert (gzip.decompress(packed.stdout), packed.masked) == (b"a test", ())
    assert b"test\0" in packed.stdout  # the name that gzip stores


async def test_a_short_secret_is_left_in_a_number_or_a_dotted_name():
    async with cavetrio.open_sandbox(policy=EXPOSED, secrets={"KEY": "1234"}) as box:
        result = await box.run(["printf", "0.1234 1234.5 a-1234 1234-b.csv, pin=1234, -1234 or 1234."])
    assert result.stdout == b"0.1234 1234.5 a-1234 1234-b.csv, pin=****, -**** or ****."


async def test_a_short_secret_leaves_steps_denials_and_audit_records_alone():
    records = []
    opening = cavetrio.open_sandbox(policy=EXPOSED, secrets={"KEY": "test"}, audit=records.append)
    async with opening as box, box.session() as session:
        step = await session.exec("display('a test'); 'the latest test'")
        with pytest.raises(cavetrio.ToolFailed) as caught:
            await session.exec("import socket; socket.gethostbyname('api.test')")
    assert (step.text, step.displays, step.masked) == ("'the latest test'", ({"text/plain": "'a test'"},), ())
    assert [each.target for each in caught.value.result.denials] == ["api.test"]
    assert [each["target"] for each in records[-1]["denials"]] == ["api.test"]


async def test_each_masked_part_is_named(snippet_entry):
    async with cavetrio.open_sandbox(snippet_entry, policy=EXPOSED, secrets={"KEY": KEY}) as box:
        for code, masked in [
            ("print(key[:-1]); result = [float('nan'), {'a': key[1:]}]", ()),
            ("result = [{'a': key}]", ("value",)),
            ("print(key, key, flush=True); print(key)", ("stdout",)),
            ("os.write(2, key.encode())", ("stderr",)),
            ("Path('a').write_text(key); Path('b').write_text('b')", ("a",)),
            ("import cavetrio; cavetrio.progress(message=key)", ("progress",)),
            ("Path(key).touch()", (MASK,)),
            ("with suppress(OSError): socket.gethostbyname(key + '.test')", ("denials",)),
        ]:
            imports = "import os, socket; from contextlib import suppress; from pathlib import Path"
            result = await snippet(box, f"{imports}; key = os.environ['KEY']\n{code}")
            assert result.masked == masked, code


async def test_keys_and_files_that_mask_alike_are_all_kept(snippet_entry):
    code = f"""
        import os, pathlib
        result = {{os.environ["KEY"]: 1, os.environ["OTHER"]: 2, "{MASK}": 3}}
        for name, number in result.items():
            pathlib.Path(name).write_text(str(number))
    """
    async with cavetrio.open_sandbox(snippet_entry, policy=TWO, secrets={"KEY": KEY, "OTHER": OTHER}) as box:
        result = await snippet(box, code)
    assert result.value == {f"{MASK} (2)": 1, f"{MASK} (3)": 2, MASK: 3}
    assert result.files == {name: b"%d" % number for name, number in result.value.items()}
    assert set(result.masked) == {"value", f"{MASK} (2)", f"{MASK} (3)"}


async def test_a_long_number_is_masked_as_a_number_too(snippet_entry):
    async with cavetrio.open_sandbox(snippet_entry, policy=EXPOSED, secrets={"KEY": "4929" * 4}) as box:
        result = await snippet(box, "import os; result = [int(os.environ['KEY']), 4929, 0.5, True]")
    assert (result.value, result.masked) == (["*" * 16, 4929, 0.5, True], ("value",))


async def test_an_image_that_holds_a_secret_is_left_out_rather_than_broken():
    code = """
import os
class Image:
    def __init__(self, comment): self.comment = comment
    def __repr__(self): return "image"
    def _repr_png_(self): return b"PNG" + self.comment.encode()
display(Image(os.environ["KEY"]), Image("plain"))
os.environ["KEY"]
"""
    async with cavetrio.open_sandbox(policy=EXPOSED, secrets={"KEY": KEY}) as box, box.session() as session:
        step = await session.exec(code)
    whole = {"text/plain": "image", "image/png": base64.b64encode(b"PNGplain").decode()}
    assert step.displays == ({"text/plain": "image"}, whole)
    assert sorted(step.masked) == ["displays", "text", "value"]


@pytest.mark.host_only
def test_the_command_line_says_what_it_masked(tmp_path, monkeypatch):
    (policy := tmp_path / "policy.yaml").write_text(json.dumps(EXPOSED))
    monkeypatch.setenv("KEY", KEY)
    run = ("run", "--policy", policy, "--secret", "KEY")
    note = "cavetrio: a secret was masked with * in: stdout\n"
    assert cli(*run, "printenv", "KEY").stderr == note
    assert cli(*run, "echo", "plain").stderr == ""
    assert json.loads(cli(*run, "--json", "printenv", "KEY").stdout)["masked"] == ["stdout"]
    master, slave = os.openpty()
    with open(master, "rb"), open(slave, "rb") as terminal:
        streams = {"stdin": terminal, "stdout": terminal, "stderr": subprocess.PIPE}
        assert cli(*run, "printenv", "KEY", capture_output=False, **streams).stderr == note
