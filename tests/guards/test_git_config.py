"""Git's configuration is read as Git reads it."""

import random
import subprocess

import pytest

from cavetrio.workspace.guards import git_config, vetting

pytestmark = pytest.mark.host_only

PIECES = [
    *["\n"] * 6,
    *["[core]", '[Remote "a.B"]', '[a "x\\"y\\\\"]', "[a.B]", '[a\t"b"]', '[a "b" ]', "[", "]"],
    *["pager", "Name", "x-1", "url"] * 2,
    *["=", " = "] * 3,
    *[
        " ",
        "\t",
        '"',
        '""',
        "#",
        ";",
        "\\\n",
        "\\n",
        "\\\\",
        '\\"',
        "\\q",
        "\\",
        "\r\n",
        "\r",
        "é",
        "\ufeff",
        "\0",
    ],
]


def by_git(text):
    done = subprocess.run(["git", "config", "-f", "-", "-lz"], input=text.encode(), capture_output=True)
    settings = (each.partition("\n") for each in done.stdout.decode().split("\0")[:-1])
    return None if done.returncode else [(key, value if found else None) for key, found, value in settings]


def spaced(settings):
    """Older versions of Git turn a tab inside a value into a space."""
    return settings and [(key, value and value.replace("\t", " ")) for key, value in settings]


@pytest.mark.parametrize("seed", range(4))
def test_what_is_accepted_means_the_same_to_git(seed):
    chance, accepted = random.Random(seed), 0
    while accepted < 150:
        text = chance.choice(["[core]", "\ufeff[a]\nb="]) + "".join(
            chance.choices(PIECES, k=chance.randint(1, 12))
        )
        try:
            ours = git_config.parse(text)
        except ValueError:
            continue
        accepted += 1
        assert spaced(ours) == spaced(by_git(text)), repr(text)


@pytest.mark.parametrize("value", ['a "b" \\ #;', " padded ", "two\nlines", "tab\there", ""])
def test_what_git_writes_is_accepted_however_it_is_saved(value, tmp_path):
    subprocess.run(["git", "config", "-f", tmp_path / "c", 'branch.a/"b".description', value], check=True)
    text = (tmp_path / "c").read_text()
    for saved in (text, "\ufeff" + text, text.replace("\n", "\r\n"), f"\n\n{text.rstrip(chr(10))}"):
        assert git_config.parse(saved) == [('branch.a/"b".description', value)]


@pytest.mark.parametrize(
    ("text", "is_harmless"),
    [
        ('[remote "o"]\nurl = git@example.invalid:a/b.git', True),
        ('[remote "o"]\nurl = https://example.invalid/b.git', True),
        ('[remote "o"]\nurl = ext::sh', False),
        ('[remote "o"]\nurl = own://a', False),
        ('[remote "o"]\nurl = ssh://-oProxyCommand=a', False),
        ('[remote "o"]\nuploadpack = a', False),
        ('[remote "o.url"]\nvcs = a', False),
        ("[core]\nfsmonitor = false", True),
        ("[CORE]FSMonitor = a", False),
        ("[core]\nworktree = /", False),
        ("[alias]\nst = status", True),
        ("[alias]\nst = !a", False),
        ("[alias]\nst = -c core.pager=a log", False),
        ('[submodule "a"]\nupdate = !a', False),
        ('[includeIf "gitdir:/"]\npath = a', False),
        ("[user]\nname = a\r[core]\npager = a", False),
        ("[unheard]\nof = 1", False),
    ],
)
def test_only_known_settings_are_harmless(text, is_harmless):
    objection = vetting.objection("/p/.git/config", text.encode(), b"", lambda path: path.startswith("/p/"))
    assert (objection is None) == is_harmless
