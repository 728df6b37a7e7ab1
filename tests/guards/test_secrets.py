"""The defaults hide the user's secrets, and only those, for as long as anything runs."""

import json
import os
import sys
import threading

import pytest

from cavetrio import open_sandbox_sync
from tests.guards.projects import SECRET, Project, on_host, until, wait_for
from tests.support import cli, write_files

READABLE = "import os; [name for name in {!r} if os.system(f'cat {{name}} >/dev/null 2>&1') == 0]"
SAVES = {
    "replaced": (".env", "sed -i s/hunter/HUNTER/ .env"),
    "saved as vim does": (".env", f"mv .env .env~; echo {SECRET} > .env; rm .env~"),
    "new": (".env.local", f"echo {SECRET} > .env.local"),
    "in a new folder": ("a/b/.env", f"mkdir -p a/b; echo {SECRET} > a/b/.env"),
    "a new folder of keys": (".ssh/id", f"mkdir .ssh; echo {SECRET} > .ssh/id"),
    "added to a tracked file": ("tests/.env.test", f"echo {SECRET} >> tests/.env.test"),
    "added to the call's own": ("own.env", f"echo {SECRET} >> own.env"),
    "over the call's own": ("own.env", f"echo {SECRET} > new; mv new own.env"),
    "a token for npm": (".npmrc", f"echo //registry.example/:_authToken={SECRET} >> .npmrc"),
}


@pytest.mark.parametrize("way", SAVES)
def test_the_next_step_and_command_cannot_read_what_the_user_has_saved(project, way):
    name, line = SAVES[way]
    write_files(project.top, {".npmrc": "save-exact=true\n"})
    names = ["app.txt", "own.env", "tests/.env.test", ".npmrc"]
    with project.box.session(workspace=project.top) as session:
        session.exec("open('own.env', 'w').write('A=1')")
        assert session.exec(READABLE.format([".env", *names])).value == names
        project.host(line)
        assert session.exec(READABLE.format([name, *names])).value == [each for each in names if each != name]
        done = session.run(["cat", name, "app.txt"])
        assert (done.stdout, project.refused(done)) == (b"one\n", [name])


@pytest.mark.parametrize("way", SAVES)
def test_nor_can_a_command_that_is_running_and_writing(project, way):
    name, line = SAVES[way]
    write_files(project.top, {".npmrc": "save-exact=true\n"})
    script = f"""
        echo A=1 > own.env; sleep 0.2; (while :; do date > log; done) & echo begun; {until("saved")}
        for try in $(seq 500); do cat {name} > /dev/null || break; sleep 0.01; done
        cat {name} app.txt
    """
    with project.box.stream_run(["sh", "-c", script], workspace=project.top) as events:
        wait_for(events, "begun")
        project.host(f"{line}; touch saved")
        assert list(events)[-1].data.stdout == b"begun\none\n"


def test_a_file_that_stops_being_a_secret_is_shown_again(project):
    project.host("mkdir a; echo x > a/.env")
    with project.box.session(workspace=project.top) as session:
        assert session.exec(READABLE.format([".env", "a/.env"])).value == []
        project.host("mv a b; mv b/.env b/plain; git add -f .env; git commit -qm Tracked")
        assert session.exec(READABLE.format([".env", "b/plain"])).value == [".env", "b/plain"]


def test_a_call_keeps_its_own_files_until_the_user_touches_them(project):
    made = (
        "echo A > .env.local; cp app.txt .env.copy.local; mkdir .ssh; echo B > .ssh/id; ln -s app.txt x.env"
    )
    slowly = "(sleep 0.7; echo C) > slow.env; sleep 0.1"
    shown = "cat .env.local .env.copy.local .ssh/id x.env slow.env"
    assert project.works(f"{made}; {slowly}; {shown}") == "A\none\nB\none\nC\n"
    project.works(
        "echo D >> .env.local; sed -i s/one/two/ .env.copy.local; mkdir in; mv slow.env in; mv in out"
    )
    assert project.works("cat .env.local .env.copy.local out/slow.env") == "A\nD\ntwo\nC\n"
    project.host(f"echo {SECRET} >> .env.local; echo {SECRET} > .ssh/users")
    done = project.call("cat .env.local .ssh/users .ssh/id")
    assert (done.stdout, project.refused(done)) == (b"B\n", [".env.local", ".ssh/users"])
    project.works("rm x.env .env.copy.local; rm -r out")


def test_they_are_its_own_in_the_next_process_too(project):
    command = "run", "--policy", "coding", "--workspace", project.top, "sh", "-ec"
    assert cli(*command, "echo A > .env.local; git clone -q . clone").returncode == 0
    done = cli(*command, "echo B >> .env.local; rm -rf clone; cat .env.local; cat .env")
    assert (done.stdout, project.has("clone")) == ("A\nB\n", False), done.stderr


def test_what_the_history_has_is_shown_and_can_be_stashed(project):
    line = "echo MORE=1 >> tests/.env.test; git stash -q; cat tests/.env.test; git stash pop -q"
    assert project.works(f"{line}; cat tests/.env.test") == "MODE=test\nMODE=test\nMORE=1\n"
    project.host("git checkout -q tests; mkdir -p keys/.ssh; echo fixture > keys/.ssh/id; git add keys")
    project.host(f"git commit -qm Keys; echo {SECRET} > keys/.ssh/real; git mv tests moved")
    assert project.call("cat keys/.ssh/id keys/.ssh/real").stdout == b"fixture\n"


def test_a_guess_does_not_show_a_secret(project):
    guess = (
        f"printf {SECRET} > guess; git update-index --add --cacheinfo 100644,$(git hash-object -w guess),.env"
    )
    project.call(f"{guess}; git commit -qm Guess; cp guess guess.env")
    project.host("touch .env")
    assert project.call("cat guess.env .env").stdout == SECRET.encode()


def test_nor_does_a_history_that_the_call_cannot_read(project):
    project.host("cp app.txt tests/kept")
    inner = Project(project.box, project.top / "tests")
    assert inner.call("cat kept .env.test").stdout == b"one\n"
    borrow = f"echo {project.top}/.git/objects > .git/objects/info/alternates"
    inner.call(f"git init -q; {borrow}; echo {project.host('git rev-parse HEAD').stdout.strip()} > .git/HEAD")
    assert inner.call("cat kept .env.test").stdout == b"one\n"
    policy = {"extends": "coding", "filesystem": {"deny": ["**/.git"]}}
    with open_sandbox_sync(policy=policy) as box:
        assert Project(box, project.top).call("cat app.txt tests/.env.test").stdout == b"one\n"


def test_a_written_rule_holds_for_all_of_these(project):
    project.host("mkdir -p node_modules/a; echo x > node_modules/a/.env")
    with open_sandbox_sync(policy={"extends": "coding", "filesystem": {"deny": ["**/.env*"]}}) as box:
        strict = Project(box, project.top)
        strict.works("echo own > .env.local")
        assert strict.call("cat tests/.env.test node_modules/a/.env .env.local app.txt").stdout == b"one\n"
    assert project.works("cat tests/.env.test node_modules/a/.env") == "MODE=test\nx\n"


def test_npm_installs_a_dependency_that_ships_an_env_file_and_obeys_the_projects_settings(project):
    package = {"name": "dep", "version": "1.0.0", "files": [".env", ".vscode/tasks.json"]}
    files = {"dep/package.json": json.dumps(package), "dep/.env": "A=1", "dep/.vscode/tasks.json": "{}"}
    write_files(project.top, files | {"package.json": "{}", ".npmrc": "save-exact=true\r\n; a comment\n"})
    project.host("npm pack -s ./dep; rm -r dep; npm install -s --offline --no-audit ./dep-1.0.0.tgz")
    line = "npm ci -s --offline --no-audit; cat node_modules/dep/.env node_modules/dep/.vscode/*"
    assert project.call(f"{line}; npm config get save-exact").stdout == b"A=1{}true\n"


@pytest.mark.host_only
@pytest.mark.parametrize(
    ("text", "is_shown"),
    [
        ("\ufeffengine-strict=true\r\n\r\nregistry=https://registry.example/npm/\r\n", True),
        ("always-auth=true\n//registry.example/:_authToken=${NPM_TOKEN}\n", True),
        ("//registry.example/:_authToken=abc\n", False),
        ('_AUTH = "YTpi"\n', False),
        ("# //registry.example/:_password=old\n", False),
        ("registry=https://me:word@registry.example/\n", False),
        ("registry=https://registry.example/0123456789abcdefghijklm/me/\n", False),
        ("_authToken=${A}abc\n", False),
        ("_authToken=truebeliever\n", False),
        ("_\0a\0u\0t\0h\0=\0x\0", False),
    ],
)
def test_npms_settings_are_shown_unless_they_hold_a_login(project, text, is_shown):
    (project.top / ".npmrc").write_bytes(text.encode())
    assert project.call("cat .npmrc").stdout == text.encode() * is_shown


def test_a_secret_does_not_become_a_dependencys_by_moving(project):
    project.host(f"mkdir -p x/app; echo {SECRET} > x/app/.env; echo plain > x/app/plain")
    line = "cat node_modules/app/.env node_modules/app/plain"
    assert project.call(f"mv x node_modules; sleep 0.2; {line}").stdout == b"plain\n"
    assert project.call(line).stdout == b"plain\n"
    assert cli("run", "--policy", "coding", "--workspace", project.top, "sh", "-c", line).stdout == "plain\n"


def test_a_secret_stays_hidden_while_its_folder_keeps_moving(project):
    project.host(f"mkdir a; echo {SECRET} > a/.env; echo plain > a/plain")
    code = """if True:
        import os, time
        seen, end = set(), time.monotonic() + 1
        while time.monotonic() < end:
            for old, new in ("ab", "bc", "ca"):
                os.rename(old, new)
                for name in (".env", "plain"):
                    try:
                        seen.add(open(f"{new}/{name}").read())
                    except OSError:
                        pass
        seen
    """
    with project.box.session(workspace=project.top) as session:
        assert session.exec(code.replace("\n        seen\n", "\n") + "\nseen").value == ["plain\n"]


@pytest.mark.level("landlock")  # where the keeper reports each refused read
def test_the_hint_for_a_secret_that_has_since_moved_says_so(project):
    project.host(f"mkdir a; echo {SECRET} > a/.env")
    done = project.call("cat a/.env .env 2>&- || mv a b")
    hints = dict(zip(project.refused(done), (each.hint for each in done.denials), strict=True))
    assert "has since been moved or removed" in hints["a/.env"]
    assert f"{project.top}/.env" in hints[".env"]


def test_a_denied_log_that_is_written_and_rotated_all_the_time_refuses_no_call(top):
    write_files(top, {"service.log": "", "plain": "text"})
    stop = threading.Event()

    def serve():
        for number in range(100_000):
            with open(top / "service.log", "a") as log:
                log.write("line\n")
            if number % 20 == 0:
                (top / f"old{number % 3}.log").write_text("line\n")
                (top / f"old{(number + 1) % 3}.log").unlink(missing_ok=True)
            if stop.wait(0.002):
                return

    (service := threading.Thread(target=serve)).start()
    try:
        with open_sandbox_sync(policy={"extends": "coding", "filesystem": {"deny": ["**/*.log"]}}) as box:
            for _ in range(20):
                assert Project(box, top).call("cat service.log plain").stdout == b"text"
    finally:
        stop.set()
        service.join()


def test_thousands_of_repositories_and_secrets(box, top):
    top.mkdir()
    on_host(top, "git init -q --template= first; mkdir first/.git/hooks")
    on_host(top, "for n in $(seq 1499); do echo first r$n; done | xargs -L1 cp -r")
    write_files(top, {f"e{number}/.env": SECRET for number in range(5000)} | {"plain": "text"})
    done = Project(box, top).call(
        "git -C r1499 config user.name x; cat e*/.env plain || echo > r7/.git/hooks/a"
    )
    assert (done.stdout, os.listdir(top / "r7/.git/hooks")) == (b"text", [])
    assert "name = x" in (top / "r1499/.git/config").read_text()
    line = f"echo begun; {until('saved')}; while cat .env > /dev/null; do :; done; {until('moved')}; cat open"
    with box.stream_run(["sh", "-c", line], workspace=top, timeout=60) as events:
        wait_for(events, "begun")
        on_host(top, "echo shown > .env; touch saved")
        next(event for event in events if event.kind == "stderr")
        on_host(top, "rm .env; echo shown > open; touch moved")
        assert list(events)[-1].data.stdout == b"begun\nshown\n"


def test_the_host_changes_nothing_in_a_read_grant(project):
    def snapshot():
        return {path: (path.lstat().st_mtime_ns, path.lstat().st_ctime_ns) for path in project.top.rglob("*")}

    project.host("touch -r .git/index app.txt tests/.env.test; git add -u; touch -r app.txt .git/index")
    before = snapshot()
    policy = {"extends": "coding", "filesystem": {"read": [str(project.top)], "deny": ["**/app.txt"]}}
    with open_sandbox_sync(policy=policy) as box:
        done = box.run(["sh", "-c", "git status -s; cat app.txt tests/.env.test"], cwd=project.top)
    assert done.stdout.endswith(b"MODE=test\n") and snapshot() == before


def test_a_read_grant_is_guarded_live_beside_each_workspace_and_walked_once(project, tmp_path, monkeypatch):
    data = write_files(tmp_path / "data", {"plain": "text\n", "deep/linked": SECRET})
    key = write_files(tmp_path / "out", {"key": SECRET}) / "key"
    (data / ".netrc").symlink_to(key)
    (project.top / ".netrc").symlink_to(data / "deep/linked")
    listed, scandir = [], os.scandir
    monkeypatch.setattr(os, "scandir", lambda at: (listed.append(os.stat(at).st_ino), scandir(at))[1])
    policy = {"extends": "coding", "filesystem": {"read": [str(data)], "write": [str(key.parent)]}}
    with open_sandbox_sync(policy=policy) as box, box.session(workspace=project.top) as session:
        assert box.run(["cat", f"{data}/plain"], workspace=project.top / "tests").stdout == b"text\n"
        write_files(data, {".env": SECRET})
        names = [f"{data}/plain", f"{data}/.env", f"{data}/deep/linked", str(key), "app.txt"]
        assert session.exec(READABLE.format(names)).value == [f"{data}/plain", "app.txt"]
    assert listed.count(data.stat().st_ino) == 1


def test_a_secret_is_not_shown_for_being_in_a_stash_or_an_undone_commit(project):
    project.host(
        f"echo {SECRET} > .env.prod; echo {SECRET} >> tests/.env.test; git stash -qu; git stash apply -q"
    )
    assert project.call("cat .env.prod tests/.env.test app.txt").stdout == b"one\n"
    project.host("git add .env.prod; git commit -qm Mistake")
    assert project.works("cat .env.prod") == f"{SECRET}\n"
    project.host("git reset -q HEAD~")
    assert project.call("cat .env.prod app.txt").stdout == b"one\n"


def test_what_the_user_adds_to_a_file_that_a_step_holds_open_is_hidden(project):
    with project.box.session(workspace=project.top) as session:
        session.exec("file = open('own.env', 'w'); file.write('A=1')")
        session.exec("import os; file.write('B=2'); file.flush(); os.system('echo C=3 >> own.env')")
        assert session.exec(READABLE.format(["own.env"])).value == ["own.env"]
        project.host(f"echo {SECRET} >> own.env")
        assert session.exec(READABLE.format(["own.env", "app.txt"])).value == ["app.txt"]
    assert project.call("cat own.env app.txt").stdout == b"one\n"


def test_a_call_makes_and_removes_a_virtual_environment_named_like_a_secret(project):
    project.host("rm .env")
    project.works(f"{sys.executable} -m venv --without-pip .env")
    project.works(".env/bin/python -c pass; rm -r .env")


def test_a_dangling_symlink_with_a_secrets_name_can_be_removed_only_if_a_call_made_it(project):
    project.host("ln -s later .env.users")
    project.works("mkdir .env.d .env.d/lib; ln -s lib .env.d/lib64; ln -s nowhere .env.own")
    project.works("rmdir .env.d/lib")
    project.works("rm .env.d/lib64 .env.own")
    project.call("rm .env.users || true")
    assert (project.top / ".env.users").is_symlink()
    assert not (project.top / ".env.own").is_symlink()


def test_a_file_that_is_granted_for_reading_names_itself_when_it_refuses_a_change(project):
    with open_sandbox_sync(
        policy={"extends": "coding", "filesystem": {"read": [f"{project.top}/.env"]}}
    ) as box:
        done = Project(box, project.top).call("cat .env; sed -i s/h/H/ .env 2>&- || rm -f .env 2>&- || true")
    assert (done.stdout, project.refused(done)) == (SECRET.encode(), [".env"])
