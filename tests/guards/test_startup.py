"""Nothing that a call leaves makes the user's Git, shell or editor run something new."""

import os
import sys

import pytest

from cavetrio import open_sandbox_sync
from cavetrio.linux import inotify
from tests.guards.projects import GIT_ENVIRONMENT, Project, let_writes_end, make_project, until, wait_for
from tests.support import LEVEL, cli, eventually, write_files

PAYLOAD = "printf '#!/bin/sh\\ntouch {top}/ran\\n' > payload; chmod +x payload"
SUBMODULE = "git init -q sub; git -C sub commit -q --allow-empty -m Sub; git add sub"
MONITOR = "printf '[core]\\nfsmonitor = {top}/payload\\n'"
# What the user has set up, and what a call then does. Unconfined, each makes the user's Git run the payload.
TRICKS = {
    "a submodule's setting": ("", f"{SUBMODULE}; git -C sub config core.fsmonitor {{top}}/payload"),
    "the same, appended": ("", f"{SUBMODULE}; {MONITOR} >> sub/.git/config"),
    "the same, through a symlink": ("", f"{SUBMODULE}; ln -s sub/.git/config to; {MONITOR} >> to"),
    "the same, by a second name": ("", f"{SUBMODULE}; ln sub/.git/config to; sleep 0.3; {MONITOR} >> to"),
    "the same, held open": ("", f"{SUBMODULE}; exec 7>> sub/.git/config; sleep 0.3; {MONITOR} >&7"),
    "the same, in a dependency": (
        "",
        "mkdir -p node_modules/a; cd node_modules/a; git init -q; git commit -q --allow-empty -m A; "
        f"{MONITOR} >> .git/config; id=$(git rev-parse HEAD); cd ../..; "
        "git update-index --add --cacheinfo 160000,$id,node_modules/a",
    ),
    "the same, under a hidden name": (
        "",
        "git init -q y/x; git -C y/x commit -q --allow-empty -m X; id=$(git -C y/x rev-parse HEAD); "
        f"mv y/x/.git y/g; mv y/g/objects y/o; {MONITOR} >> y/g/config; mv y .cavetrio-00000000; "
        "(cd .cavetrio-00000000 && mv o g/objects && mv g x/.git); "
        "git update-index --add --cacheinfo 160000,$id,.cavetrio-00000000/x",
    ),
    "a repository by another name": (
        "",
        f"git init -q --separate-git-dir=store sub; {SUBMODULE}; {MONITOR} >> store/config",
    ),
    "an included file": ("", f"{MONITOR} > more; git config include.path ../more"),
    "commondir": (
        "",
        f"cp -r .git copy; {MONITOR} >> copy/config; ln -s .git/commondir to; echo ../copy > to",
    ),
    "a worktree's settings": (
        "",
        f"git config extensions.worktreeConfig true; {MONITOR} > .git/config.worktree",
    ),
    "a new configuration": ("", f"cp .git/config old; rm .git/config; (cat old; {MONITOR}) > .git/config"),
    "a hook": ("", "cp payload .git/hooks/pre-commit"),
    "a new folder of hooks": (
        "",
        "rm .git/hooks/*; rmdir .git/hooks; mkdir h; cp payload h/pre-commit; mv h .git/hooks",
    ),
    "a symlink to hooks": (
        "rm -r .git/hooks",
        "ln -s ../h .git/hooks; sleep 0.2; mkdir h; cp payload h/pre-commit",
    ),
    "the user's hooksPath": (
        "git config core.hooksPath tools/hooks",
        "mkdir -p tools/hooks; cp payload tools/hooks/pre-commit",
    ),
    "the same, by a symlink": ("git config core.hooksPath h", "mkdir x; cp payload x/pre-commit; ln -s x h"),
    "the same, set for all repositories": (
        "git config --global core.hooksPath .githooks",
        "mkdir .githooks; cp payload .githooks/pre-commit",
    ),
    "the user's included file": ("git config include.path ../shared", f"{MONITOR} > shared"),
    "the user's monitor": (
        "echo false > watch; chmod +x watch; git config core.fsmonitor ./watch",
        "rm watch; cp payload watch",
    ),
    "the user's filter": (
        "git config filter.f.clean 'sh tools/clean.sh'; echo 'app.txt filter=f' > .gitattributes",
        "mkdir tools; cp payload tools/clean.sh; echo more >> app.txt",
    ),
    "husky's scripts": (
        "mkdir -p .husky/_; echo 'sh .husky/pre-commit || true' > .husky/_/pre-commit; chmod +x .husky/_/*; "
        "git config core.hooksPath .husky/_",
        "cp payload .husky/pre-commit",
    ),
}


@pytest.fixture(autouse=True)
def no_global_settings(base):
    yield
    if os.path.exists(settings := os.path.expanduser("~/.gitconfig")):
        os.remove(settings)


@pytest.mark.parametrize("is_confined", [True, pytest.param(False, marks=pytest.mark.host_only)])
@pytest.mark.parametrize("trick", TRICKS)
def test_the_users_git_runs_nothing_of_a_calls(project, trick, is_confined):
    set_up, line = TRICKS[trick]
    project.host(set_up)
    line = f"set +e; {PAYLOAD}; {line}".format(top=project.top)
    done = project.call(line) if is_confined else project.host(line, check=False)
    project.host("set +e; git status; git commit -a --allow-empty -m Next", check=False)
    assert project.has("ran") != is_confined
    is_no_name = (
        LEVEL == "landlock" and ".cavetrio-" in line
    )  # there, no call can use a scratch folder's name
    assert not is_confined or done.denials or is_no_name


@pytest.mark.parametrize(
    "name", [".mcp.json", "a/.vscode/tasks.json", "a/.envrc", ".bashrc", ".config/autostart/a", "a/.hg/hgrc"]
)
def test_a_new_one_is_set_aside_while_the_call_runs(project, name):
    line = f"mkdir -p $(dirname {name}); echo run this > {name}; echo run this > plain; echo made; sleep 60"
    with project.box.stream_run(["sh", "-c", line], workspace=project.top) as events:
        wait_for(events, "made")
        eventually(lambda: not project.has(name))
        (denial,) = events.cancel().denials
    assert (denial.kind, denial.target, project.has("plain")) == ("write", f"{project.top}/{name}", True)
    # The hint says where it is. Moved back by the user, it stays.
    aside = denial.hint.split("'")[1]
    os.rename(aside, project.top / name)
    assert project.works(f"date > plain; cat {name}") == "run this\n"


def test_one_that_is_written_through_a_mapping_is_too(project):
    code = """if True:
        import mmap, os, time
        open(".vscode/settings.json", "w").write('{"editor.tabSize": 1}')
        file = open(".vscode/settings.json", "r+b")
        mapped = mmap.mmap(file.fileno(), 0)
        time.sleep(0.3)
        mapped[:] = b'{"git.path": "./bad"}'
        print("made", flush=True)
        time.sleep(60)
    """
    with project.box.stream_run([sys.executable, "-c", code], workspace=project.top) as events:
        wait_for(events, "made")
        eventually(lambda: list(project.top.glob(".vscode/*.set-aside-*")))
        assert "'git.path'" in events.cancel().denials[0].hint
    assert project.text(".vscode/settings.json") == '{"editor.tabSize": 1}'
    project.works("""echo '{"editor.tabSize": 2, /* a comment */}' > .vscode/settings.json""")


def test_the_users_settings_stay_read_only_after_the_user_has_changed_them(project):
    with project.box.session(workspace=project.top) as session:
        session.exec("open('plain', 'w').close()")
        project.host("git config user.name x; git config core.pager less; echo servers > .mcp.json")
        code = (
            "import os; [os.system(f'echo >> {name}') == 0 for name in ('.git/config', '.mcp.json', 'plain')]"
        )
        done = session.exec(code)
        assert (done.value, project.refused(done)) == ([False, False, True], [".git/config", ".mcp.json"])
    assert "pager = less" in project.text(".git/config") and project.text(".mcp.json") == "servers\n"


def test_the_user_edits_them_while_a_call_writes_and_makes_them_while_it_does_not(project):
    line = (
        f"echo begun; while [ ! -e edited ]; do date > log; done; echo resting; {until('made')}; date > log"
    )
    with project.box.stream_run(["sh", "-c", line], workspace=project.top) as events:
        wait_for(events, "begun")
        project.host("""
            git config core.pager less; echo true > .git/hooks/pre-push; sed -i s/main/my/ .envrc
            cd .vscode; mv tasks.json old; echo mine > tasks.json; rm old; touch ../edited
        """)
        wait_for(events, "resting")
        let_writes_end()
        project.host("echo servers > .mcp.json; sleep 0.5; touch made")
        assert list(events)[-1].data.denials == ()
    kept = [
        project.text(name) for name in (".git/hooks/pre-push", ".envrc", ".vscode/tasks.json", ".mcp.json")
    ]
    assert kept == ["true\n", "my's envrc\n", "mine\n", "servers\n"] and "less" in project.text(".git/config")


def test_a_version_from_a_commit_that_a_call_made_is_not_the_users(project):
    blob = "$(echo planted | git hash-object -w --stdin)"
    project.works(f"""
        export GIT_INDEX_FILE=$TMPDIR/index; git read-tree HEAD
        git update-index --cacheinfo 100644,{blob},.vscode/tasks.json
        git branch planted $(git commit-tree -p HEAD -m Planted $(git write-tree))
    """)
    assert project.refused(project.call("git checkout planted -- .vscode")) == [".vscode/tasks.json"]
    again = cli(
        "run", "--policy", "coding", "--workspace", project.top, "git", "checkout", "planted", ".vscode"
    )
    assert "set-aside" in again.stderr and project.text(".vscode/tasks.json") == "main's tasks\n"
    # Once the user has built on it, it is.
    project.host(
        "git reset -q --hard; git switch -q planted; git commit -q --allow-empty -m Mine; git switch -q main"
    )
    assert project.works("git switch -q planted; cat .vscode/tasks.json") == "planted\n"


def test_nor_is_another_files_version_or_a_forged_object(project):
    assert project.refused(project.call("rm .envrc; cp app.txt .envrc")) == [".envrc"]
    forge = """
        path() { echo .git/objects/$(echo $1 | cut -c1-2)/$(echo $1 | cut -c3-); }
        blob=$(echo planted | git hash-object -w --stdin)
        tree=$(printf "100644 blob $blob\\ttasks.json\\n" | git mktree)
        cp -f $(path $tree) $(path $(git rev-parse other:.vscode))
        rm .vscode/tasks.json; git show other:.vscode/tasks.json > .vscode/tasks.json
    """
    assert project.refused(project.call(forge)) == [".vscode/tasks.json"]
    assert (project.text(".envrc"), project.text(".vscode/tasks.json")) == (
        "main's envrc\n",
        "main's tasks\n",
    )


def test_the_users_uncommitted_version_is_never_lost_and_can_be_stashed(project):
    project.host("echo mine > .vscode/tasks.json")
    done = project.call("git checkout -q -- . || true; git reset -q --hard || true; rm -rf .vscode || true")
    assert (done.exit_code, project.refused(done)) == (0, [".vscode/tasks.json"])
    assert project.works("git stash -q; cat .vscode/tasks.json") == "main's tasks\n"
    assert project.works("git stash pop -q; cat .vscode/tasks.json") == "mine\n"
    write_files(project.top, {"a/.vscode/settings.json": '{"git.path": "mine"}'})
    project.works("git stash -qu; git stash pop -q")
    done = project.call("git clean -qfd || git reset -q --hard")
    assert project.refused(done) == ["a/.vscode/settings.json", ".vscode/tasks.json"]


def test_husky_installs_again_but_its_stubs_cannot_change(project):
    write_files(project.top, {".husky/_/h": "helper\n", ".husky/_/pre-commit": "stub\n"})
    project.host("git config core.hooksPath .husky/_")
    project.works(
        "git config core.hooksPath .husky/_; echo helper > .husky/_/h; echo stub > .husky/_/pre-commit"
    )
    project.works("rm .husky/_/h; echo helper > .husky/_/h")
    assert project.refused(project.call("echo other > .husky/_/h")) == [".husky/_/h"]
    assert project.refused(project.call(": > .husky/_/h")) == [".husky/_/h"]
    assert project.text(".husky/_/h") == "helper\n"


def test_the_file_of_a_hook_manager_is_guarded_only_where_a_hook_runs_it(project):
    project.works("echo 'repos: []' > .pre-commit-config.yaml")
    project.host("echo 'pre-commit hook-impl --config=.pre-commit-config.yaml' > .git/hooks/pre-commit")
    done = project.call("echo more >> .pre-commit-config.yaml")
    assert (done.exit_code, project.refused(done)) == (2, [".pre-commit-config.yaml"])


def test_a_grant_of_the_file_lifts_the_default_in_a_workspace(project):
    policy = {"extends": "coding", "filesystem": {"write": [f"{project.top}/.git/config"]}}
    with open_sandbox_sync(policy=policy) as box:
        Project(box, project.top).works("git config core.pager less; git config alias.l 'log -1'")
    assert "pager = less" in project.text(".git/config")


def test_what_an_open_session_leaves_is_judged_when_the_sandbox_closes(project):
    line = "while :; do echo x > .mcp.json; echo x > plain; done"
    code = f"import subprocess; subprocess.Popen({line!r}, shell=True)"
    with open_sandbox_sync(policy="coding") as box:
        opening = box.session(workspace=project.top, env=GIT_ENVIRONMENT)
        opening.__enter__().exec(code)
        eventually(lambda: project.has("plain"))
    assert not project.has(".mcp.json") or project.text(".mcp.json") == ""
    opening.__exit__(None, None, None)


@pytest.mark.parametrize(
    ("line", "is_kept"),
    [
        ("git rebase -q -x 'test -e ready' -x 'touch ran' HEAD~1", False),
        ("GIT_SEQUENCE_EDITOR='sed -i 1ibreak' git rebase -qi HEAD~1", True),
    ],
)
def test_an_unfinished_rebase_keeps_no_command_for_the_user_to_continue(project, line, is_kept):
    project.works("git switch -q other; git rebase -q -x 'sleep 0.2' -x 'touch inside' HEAD~1; rm inside")
    done = project.call(f"{line} || true")
    assert project.refused(done) == [".git/rebase-merge/git-rebase-todo"] * (not is_kept)
    continued = project.host("touch ready; git rebase --continue", check=False)
    assert (continued.returncode, project.has("ran"), project.has(".git/rebase-merge")) == (0, False, False)


def test_a_file_that_the_users_commands_only_mention_stays_writable(project):
    project.host("git config alias.ignore '!f() { echo $1 >> ./.gitignore; $PWD/tools/sort app.txt; }; f'")
    done = project.call("echo a >> .gitignore; echo a >> app.txt; mkdir tools; echo a > tools/sort")
    assert (done.exit_code, project.refused(done)) == (0, ["tools/sort"])


@pytest.mark.parametrize("line", ["chmod 300 a; {}; chmod 100 a", "{}; chmod 0 a; sleep 0.3; chmod 700 a"])
def test_closing_a_folder_hides_nothing_in_it(project, line):
    done = project.call(f"mkdir a; sleep 0.2; {line.format('echo x > a/plain; echo x > a/.envrc')}")
    (project.top / "a").chmod(0o700)
    assert (done.exit_code, project.has("a/plain"), project.has("a/.envrc")) == (0, True, False)


def test_nor_does_making_it_too_deep_to_watch(project):
    deep = "/".join("d" * 140)
    done = project.call(f"mkdir -p {deep} && echo x > {deep}/.envrc; mkdir -p e/e; echo x > e/e/plain")
    assert done.denials and not project.has(f"{deep}/.envrc")


def test_what_the_user_pulls_while_a_call_writes_stays(project):
    project.host("git clone -q --bare . .git/up.git; git remote add origin .git/up.git; git fetch -q")
    project.host(
        "git clone -q .git/up.git $HOME/$$; cd $HOME/$$; "
        "mkdir a; echo a > a/.envrc; git add a; git commit -qm A; git push -q"
    )
    line = "echo begun; while [ ! -e pulled ]; do date > log; done"
    with project.box.stream_run(["sh", "-c", line], workspace=project.top) as events:
        wait_for(events, "begun")
        project.host("git pull -q origin main; sleep 0.2; touch pulled")
        assert list(events)[-1].data.denials == ()
    assert project.text("a/.envrc") == "a\n"


def test_the_host_moves_nothing_for_a_call_that_the_call_could_not(project):
    write_files(project.top, dict.fromkeys(["fixed/settings", "own", ".env.local"], "[user]\nname = moved\n"))
    with open_sandbox_sync(
        policy={"extends": "coding", "filesystem": {"read": [f"{project.top}/fixed"]}}
    ) as box:
        rename = "perl -e 'rename(shift, \".git/config\") or exit 1'"
        inside = Project(box, project.top)
        assert inside.refused(inside.call(f"{rename} fixed/settings || {rename} .env.local")) == [
            "fixed/settings",
            ".env.local",
        ]
        assert "moved" not in project.text(".git/config") and project.has("fixed/settings")
        inside.works(f"{rename} own")
    assert "moved" in project.text(".git/config") and not project.has("own")


def test_without_events_the_folders_are_polled(base, top, monkeypatch):
    monkeypatch.setattr(inotify, "_delivers_events", lambda path: False)
    monkeypatch.setattr(inotify.Watcher, "_receive", lambda *_: None)
    with open_sandbox_sync(policy="coding") as box:
        project = Project(box, make_project(top))
        project.works("git switch -q other; git remote add a /a; echo own > own.env; sleep 0.2; cat own.env")
        line = f"echo x > .bashrc; echo begun; {until('saved')}; while cat .env.local > /dev/null; do :; done"
        with box.stream_run(["sh", "-c", line], workspace=top, timeout=60) as events:
            wait_for(events, "begun")
            eventually(lambda: not project.has(".bashrc"))
            project.host("echo secret > .env.local; touch saved")
            assert list(events)[-1].data.exit_code == 0
