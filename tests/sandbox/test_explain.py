"""`explain` says what the kernel does."""

import functools
import os
import random
import shutil
import socket
from contextlib import ExitStack

import pytest

from cavetrio import PolicyError, open_sandbox_sync
from cavetrio.policy.explaining.access import explain_connect, explain_exec
from cavetrio.supervisor.setup import Options, prepare
from cavetrio.workspace.guards import explain_on_disk
from tests.support import LEVEL, snippet

FOLDERS = ["a", "b", "c", ".ssh", ".git", "hooks"]
FILES = ["x.txt", "y.txt", "k.pem", ".env", "config", ".bashrc", "run"]
LINKS = ["l1", "l2", "l.pem", ".envrc"]
GLOBS = ["**/*.pem", "**/b", "**/a/*.txt", "**/c/**/run"]
PROBE = """
import os, subprocess

def works(deed, path):
    try:
        if deed == "exec":
            return subprocess.run([path]).returncode == 0
        if deed == "write":
            os.close(os.open(path, os.O_WRONLY | os.O_CREAT))
            return True
        with open(path, "rb") as file:
            return file.read(2) == b"#!"
    except OSError:
        return False

result = [works(*each) for each in probes]
"""


def grow_tree(chance, top):
    folders, files, links = [top], [], []
    top.mkdir()
    for _ in range(10):
        (folder := chance.choice(folders) / chance.choice(FOLDERS)).mkdir(exist_ok=True)
        folders.append(folder)
    for _ in range(25):
        (file := chance.choice(folders) / chance.choice(FILES)).write_text("#!/bin/sh\n")
        file.chmod(0o755)
        files.append(file)
    for _ in range(6):
        link, target = (
            chance.choice(folders) / chance.choice(LINKS),
            chance.choice(folders[1:] + files + links),
        )
        if not link.is_symlink():
            link.symlink_to(chance.choice([target, os.path.relpath(target, link.parent)]))
            links.append(link)
    return folders, files, links


def draw_policy(chance, folders, files, links):
    def some(choices, most):
        return [str(each) for each in chance.sample(choices, chance.randint(0, most))]

    anything = folders + files + links
    return {
        "filesystem": {
            "read": some(folders[:4], 1) + some(anything, 3),
            "write": some(folders[:4], 1) + some(anything, 3),
            "workspaces": [str(folders[0])],
            "deny": some(GLOBS, 1) + some(anything[1:], 2),
            "read_only": some(GLOBS, 1) + some(anything[1:], 2),
        },
        "subprocesses": chance.choice([True, True, False, some(files, 3)]),
        "side_effects": chance.random() < 0.85,
    }


def draw_probes(chance, folders, files, links):
    paths = [*files, *(link for link in links if link.is_file())]
    for link in filter(os.path.isdir, links):
        paths += [link / each.name for each in link.iterdir() if each.is_file()]
    detours = [f"{folder}/{os.path.relpath(chance.choice(files), folder)}" for folder in folders]
    probes = [(deed, str(path)) for path in sorted(set(paths)) for deed in ("read", "write", "exec")]
    new = [("write", f"{folder}/{name}") for folder in folders for name in ("new", "new.pem", "commondir")]
    return probes + new + [("read", path) for path in detours]


@pytest.mark.parametrize("seed", [0, 1, 2, 3, 26, 35, 43, 45, 70, 83])
def test_paths_and_programs(seed, tmp_path, snippet_entry):
    chance = random.Random(seed)
    tree = grow_tree(chance, tmp_path / "tree")
    while True:
        policy = draw_policy(chance, *tree)
        try:
            setup = prepare(Options(snippet_entry, policy))
        except PolicyError as error:
            assert "by the symlink" in error.message
        else:
            break
    plan = setup.plans["tools", setup.policy.base]

    @functools.cache
    def explain(deed, path):
        if deed == "exec":
            return explain_exec(plan, path).allowed and explain("read", path)
        return explain_on_disk(plan, deed, path).allowed

    probes = draw_probes(chance, *tree)
    said = [{explain(*probe)} for probe in probes]
    if LEVEL == "landlock":  # there, a way round that the sandbox would not show can lead to a granted file
        said = [
            says | {explain(deed, os.path.realpath(path))}
            for says, (deed, path) in zip(said, probes, strict=True)
        ]
    with open_sandbox_sync(snippet_entry, policy=policy) as box:
        done = snippet(box, PROBE, given={"probes": probes}).value
    # What was set aside afterwards was not written, in the end.
    done = [did and os.path.lexists(path) for (_, path), did in zip(probes, done, strict=True)]
    wrong = [(*probe, did) for probe, says, did in zip(probes, said, done, strict=True) if did not in says]
    assert not wrong, policy


def test_destinations(snippet_entry):
    chance = random.Random(0)
    with ExitStack() as stack:
        ports = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(8)
        ]
        targets = [(host, port) for host in ("127.0.0.1", "localhost") for port in ports]
        policy = {"network": {"allow": [f"{host}:{port}" for host, port in chance.sample(targets, 5)]}}
        setup = prepare(Options(snippet_entry, policy))
        said = [explain_connect(setup.plans["tools", setup.policy.base], *each).allowed for each in targets]
        code = """
            import socket
            result = []
            for host, port in targets:
                with socket.socket() as client:
                    result.append(client.connect_ex((host, port)) == 0)
        """
        with open_sandbox_sync(snippet_entry, policy=policy) as box:
            assert snippet(box, code, given={"targets": targets}).value == said, policy
        assert True in said and False in said


@pytest.mark.host_only
def test_a_program_is_found_on_the_sandboxs_path():
    setup = prepare(Options(policy={"subprocesses": ["cat"]}))
    plan = setup.plans["commands", setup.policy.commands]
    assert explain_exec(plan, "cat").allowed and explain_exec(plan, shutil.which("cat")).allowed
    assert explain_exec(plan, "ls").hint == 'commands: {subprocesses: ["ls"]}'
