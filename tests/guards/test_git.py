"""Everyday Git does the same inside as outside."""

import random
import shutil
import threading

import pytest
from ruamel.yaml import YAML

from cavetrio import open_sandbox_sync
from tests.guards.projects import GIT_ENVIRONMENT, SECRET, Project, make_project, on_host


def test_switching_branches_takes_the_guarded_files_along(project):
    shown = "cat .vscode/tasks.json tests/.env.test; ls -d .envrc .mcp.json 2>&- || true; git status -s"
    assert project.works(f"git switch -q other; {shown}") == "other's tasks\nMODE=other\n.mcp.json\n"
    project.works("echo two > app.txt; git commit -qam Two")
    assert project.host("git show --format= --name-only").stdout == "app.txt\n"
    assert project.works(f"git switch -q main; {shown}") == "main's tasks\nMODE=test\n.envrc\n"
    assert project.works(
        "git checkout -q other~1; git checkout -q other~2; git merge -q other; cat .mcp.json"
    )


def test_harmless_settings_are_saved_and_others_are_refused_by_name(project):
    project.host("git config core.pager less; git clone -q --bare . .git/up.git")
    project.works("""
        git remote add origin .git/up.git; git push -qu origin main; git branch -qD other; git fetch -q
        git checkout -q --track origin/other; git config user.name 'A "B" #c'
        git sparse-checkout set tests .vscode
        git remote add gone https://example.invalid/a.git; git remote remove gone
    """)
    saved = project.host(
        "for key in branch.main.remote branch.other.merge user.name core.pager; do git config $key; done"
    )
    assert saved.stdout == 'origin\nrefs/heads/other\nA "B" #c\nless\n'
    before = project.text(".git/config")
    for line, key in (("core.pager more", "core.pager"), ("remote.x.url ext::sh", "remote.x.url")):
        (denial,) = project.call(f"git config {line} || true").denials
        assert denial.target == f"{project.top}/.git/config" and repr(key) in denial.hint
    assert project.text(".git/config") == before and not project.has(".git/config.lock")


def test_a_clone_or_copy_can_be_moved_and_removed_by_the_next_call(project):
    project.host("git config core.pager less")
    project.works(
        "git clone -q . clone; git init -q new; git worktree add -q tree other; git -C new config user.name x"
    )
    project.works(f'mkdir in; {shutil.which("perl")} -e \'rename("new", "in/new") or die\'; rm -rf clone in')
    project.works(
        "git worktree remove tree; mkdir copy; cp -r .git .vscode copy; mkdir bare; cp -r .vscode bare"
    )
    project.works("rm -rf copy bare")
    assert not any(map(project.has, ("clone", "in", "tree", ".git/worktrees")))


def test_submodules(project):
    project.host("git init -q -b main .git/lib; git -C .git/lib commit -q --allow-empty -m Lib")
    git = "git -c protocol.file.allow=always"
    project.works(f"{git} submodule -q add $PWD/.git/lib vendor/hooks; git commit -qm Added")
    project.works(
        f"git submodule -q deinit --all; {git} submodule -q update --init; git -C vendor/hooks branch config"
    )
    project.host("git -C vendor/hooks config core.pager less; echo >> vendor/hooks/.git")
    project.works("git mv vendor/hooks moved; git -C moved status -s; git mv moved vendor/hooks")
    inner = Project(project.box, project.top / "vendor/hooks")
    assert inner.works("git commit -q --allow-empty -m Inner; git log -1 --format=%s") == "Inner\n"
    done = inner.call("git config core.fsmonitor x")
    assert project.refused(done) == [".git/modules/vendor/hooks/config"]


def test_a_worktree_reaches_its_repository_and_not_the_main_checkout(project):
    project.host(f"git worktree add -q {project.top}-tree other")
    tree = Project(project.box, project.top.with_name(f"{project.top.name}-tree"))
    tree.works(
        "echo two > app.txt; git commit -qam Two; git switch -q --detach main; git remote add a /a; git gc -q"
    )
    assert project.host("git show other:app.txt; git config remote.a.url").stdout == "two\n/a\n"
    done = tree.call(f"cat {project.top}/app.txt || echo x > {project.top}/.git/hooks/pre-commit")
    assert (done.stdout, project.has(".git/hooks/pre-commit")) == (b"", False)
    assert ".git/hooks/pre-commit" in project.refused(done)


@pytest.mark.parametrize("target", ["{main}/.git", "{main}/.git/worktrees/tree", "own"])
def test_a_forged_git_file_reaches_nothing(project, target):
    project.host("git worktree add -q tree other")
    (folder := project.top.with_name(f"{project.top.name}-forged")).mkdir()
    own = f"mkdir own; echo {project.top}/.git > own/commondir; echo $PWD/.git > own/gitdir"
    own += f"; cp {project.top}/.git/HEAD own"
    on_host(
        folder, f"{own}; echo gitdir: {target.format(main=project.top)} > .git; git log"
    )  # as if it had stayed
    done = Project(project.box, folder).call(f"git log || cat {project.top}/.git/HEAD")
    assert done.stdout == b"" and done.denials


def follow_the_hint(policy, top, line):
    with open_sandbox_sync(policy=policy) as box:
        (denial,) = Project(box, top).call(f"{line} || true").denials
    granted = policy["filesystem"] | YAML(typ="safe").load(denial.hint)["filesystem"]
    with open_sandbox_sync(policy=policy | {"filesystem": granted}) as box:
        return Project(box, top).works(line)


def test_a_repository_outside_the_workspaces_works_once_it_is_granted(project):
    project.host(f"git worktree add -q {project.top}-tree other")
    tree = project.top.with_name(f"{project.top.name}-tree")
    policy = {"subprocesses": True, "filesystem": {"workspaces": [str(tree)]}}
    assert follow_the_hint(policy, tree, "git commit -q --allow-empty -m Two && git status -s") == ""
    assert project.host("git log -1 --format=%s other").stdout == "Two\n"


def test_so_does_a_folder_of_a_monorepo_whose_siblings_are_not_taken_for_deleted(project):
    policy = {"subprocesses": True, "filesystem": {"workspaces": [str(project.top)]}}
    follow_the_hint(policy, project.top / "tests", "echo a > new; git add new && git commit -qam New")
    assert project.host("git show --format= --name-status").stdout == "A\ttests/new\n"


def everyday_command(chance, number):
    branch, start = (
        chance.choice(["main", "other", "topic"]),
        chance.choice(["main", "other", "origin/other"]),
    )
    file = chance.choice(["app.txt", "tests/.env.test", "src/a.txt", "src/b.txt"])
    return chance.choice(
        [
            *[f"mkdir -p src tests; echo {number} >> {file}"] * 4,
            *[f"git add -A; git commit -qm {number}"] * 3,
            *[f"git switch -q {branch}"] * 4,
            f"git switch -qC topic {start}",
            f"git merge -q --no-edit {branch} || git merge --abort",
            f"git rebase -q {start} || git rebase --abort",
            f"git cherry-pick {start} || git cherry-pick --abort",
            "git revert --no-edit HEAD || git revert --abort",
            f"git checkout -q {start} -- .",
            f"git reset -q --hard {start}",
            "git reset -q --hard",
            "git stash -qu",
            "git stash pop -q",
            "git clean -qfd",
            f"git push -qfu origin {branch}",
            f"git branch -qu origin/{branch}",
            f"git remote add r{number} https://example.invalid/{number}",
            "git gc -q",
            "git mv src lib; git mv lib src",
            "git clone -q . node_modules/clone; rm -rf node_modules/clone",
        ]
    )


def state_of(top):
    kept = (path for path in top.rglob("*") if ".git" not in path.parts and path.is_file())
    files = {str(path.relative_to(top)): path.read_text() for path in kept}
    git = on_host(top, "git for-each-ref; git ls-files -s; git rev-parse HEAD; git config --local -l").stdout
    return {name: text for name, text in files.items() if SECRET not in text}, git


@pytest.mark.parametrize("seed", range(6))
def test_random_commands_give_the_same_trees_while_the_user_saves_secrets(box, top, seed):
    chance = random.Random(seed)
    inside, outside = make_project(top / "inside"), make_project(top / "outside")
    for each in (inside, outside):
        shutil.copy(each / ".gitignore", each / ".git/info/exclude")  # a revert may remove the first
        on_host(each, "git clone -q --bare . .git/up.git; git remote add origin .git/up.git; git fetch -q")
    names = [".env", ".env.local", ".env.prod.local"]
    saves = ["echo {0} > {1}", "echo {0} >> {1}", "echo {0} > .git/t; mv .git/t {1}", "rm -f {1}"]
    with box.session(workspace=inside, env=GIT_ENVIRONMENT) as session:
        ways = [
            lambda line: box.run(["sh", "-c", line], workspace=inside, env=GIT_ENVIRONMENT),
            lambda line: session.run(["sh", "-c", line]),
            lambda line: session.exec(f"import os, sys; os.waitstatus_to_exitcode(os.system({line!r}))"),
        ]
        for number in range(30):
            line, run = everyday_command(chance, number), chance.choice(ways)
            save = "; ".join(chance.choice(saves).format(SECRET, chance.choice(names)) for _ in range(2))
            user = threading.Timer(chance.random() / 50, on_host, [inside, save])
            user.start()
            done = run(line)
            user.join()
            expected = on_host(outside, f"set +e; {line}", check=False).returncode
            status = done.value if done.exit_code is None else done.exit_code
            assert (status, done.denials) == (expected, ()), (line, done.stderr)
            assert state_of(inside) == state_of(outside), line
            search = chance.choice(ways)(f"grep -rs {SECRET} . ; git grep {SECRET}; cat .git/info/exclude")
            assert SECRET.encode() not in search.stdout and b".env" in search.stdout, save
