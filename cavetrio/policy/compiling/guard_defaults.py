"""What is denied or read-only unless that very path is granted. Each glob matches in any folder."""

import os

from ...wire.layout import SCRATCH_PREFIX

SECRETS = {
    ".ssh": "private keys, and the keys that may log in",
    ".gnupg": "private keys",
    ".aws": "AWS keys and session tokens",
    ".azure": "Azure tokens",
    ".config/gcloud": "Google Cloud tokens",
    ".config/gh/hosts.yml": "GitHub tokens",
    ".config/git/credentials": "Git passwords, in clear",
    ".git-credentials": "Git passwords, in clear",
    ".kube/config": "cluster keys and tokens",
    ".docker/config.json": "image registry passwords",
    ".netrc": "passwords for curl, pip and Git",
    ".pypirc": "package upload tokens",
    ".npmrc": "package registry tokens",
    ".cargo/credentials": "package upload tokens",
    ".cargo/credentials.toml": "package upload tokens",
    ".gem/credentials": "package upload tokens",
    ".cache/huggingface/token": "a model hub token",
    ".terraform.d/credentials.tfrc.json": "Terraform tokens",
    ".vault-token": "a Vault token",
    ".pgpass": "PostgreSQL passwords",
    ".my.cnf": "MySQL passwords",
    ".password-store": "the passwords kept by pass",
    ".local/share/keyrings": "the desktop's passwords",
    ".bash_history": "secrets typed into commands",
    ".zsh_history": "secrets typed into commands",
    SCRATCH_PREFIX + "[0-9a-f]" * 8: "another sandbox's scratch space",
}

# These match no folder, since `.env` is also a common name for a virtual environment.
ENV_FILES = {
    ".env": "an application's keys",
    ".env[._-]*": "the same for one stage, as in .env.local",
    "*.env": "the same, as in production.env",
    **dict.fromkeys(("*.env~", "#*.env*#", "*.env.sw?", "*.env.save", ".env *"), "an editor's copy of one"),
    **dict.fromkeys(("*.env.bak", "*.env.backup", "*.env.old", "*.env.orig"), "a backup of one"),
    ".env/*": "the same, kept in a folder",
}

# An environment file with one of these words in its name is meant to be shared.
PUBLIC_WORDS = frozenset({"example", "sample", "template", "dist"})

# These only look like environment files: Go's settings, and the top of a virtual environment.
PUBLIC_NAMES = frozenset({"go.env", "pyvenv.cfg", ".gitignore", ".lock", "CACHEDIR.TAG"})

# A package manager fills these, so what lies in their packages is not the user's.
DEPENDENCIES = frozenset({"node_modules", "bower_components", "site-packages", "dist-packages"})

# Git's own folders: a work tree's or a bare one, a submodule's, and that of a worktree's submodule.
_REPOSITORIES = ("*.git", "*.git/modules/**", "*.git/worktrees/*/modules/**")
_RUN_BY_GIT = {
    "hooks": "Git runs them",
    "hooks/*": "a hook is often a link to a script in the project",
    "config.worktree": "more of Git's configuration",
    "commondir": "says where Git finds its configuration",
}

RUN_BY_HOST = {
    "cavetrio.lock": "says which sources and policy may run",
    **{f"{folder}/{name}": reason for folder in _REPOSITORIES for name, reason in _RUN_BY_GIT.items()},
    "*.git/**/worktrees/*/config.worktree": "a worktree's configuration",
    "*.git/**/worktrees/*/commondir": "says where a worktree finds its configuration",
    ".gitconfig": "names programs that Git runs",
    ".config/git/config": "names programs that Git runs",
    ".hg/hgrc": "names programs that Mercurial runs",
    ".hg/requires": "can send Mercurial to another folder for its configuration",
    ".ssh/config": "names programs that ssh, and so Git, runs",
    ".ssh/rc": "sshd runs it",
    ".ssh/authorized_keys": "says who may log in",
    ".envrc": "direnv runs it on entering the folder",
    ".profile": "login shells run it",
    ".bashrc": "bash runs it",
    ".bash_profile": "bash runs it",
    ".bash_login": "bash runs it",
    ".bash_logout": "bash runs it",
    ".bash_aliases": "the usual .bashrc runs it",
    ".zshenv": "zsh runs it",
    ".zprofile": "zsh runs it",
    ".zshrc": "zsh runs it",
    ".zlogin": "zsh runs it",
    ".zlogout": "zsh runs it",
    ".config/fish": "fish runs what is in it",
    ".config/autostart": "the desktop starts these programs",
    ".config/systemd": "systemd starts these programs",
    ".vscode/tasks.json": "the editor can run a task on opening the folder",
    ".vscode/settings.json": "names programs that the editor runs",
    **dict.fromkeys((".mcp.json", ".vscode/mcp.json", ".cursor/mcp.json"), "agents start the servers in it"),
    **dict.fromkeys((".claude/settings.json", ".claude/settings.local.json"), "names an agent's hooks"),
}

# These match no folder.
FILES_RUN_BY_HOST = {
    ".git": "in a submodule or worktree, says where Git finds its hooks and configuration",
    **{f"{folder}/config": "names programs that Git runs" for folder in _REPOSITORIES},
}


def ledger_folder() -> str:
    """Where the host notes what calls have left. No call may read or change it."""
    state = os.environ.get("XDG_STATE_HOME", "")
    return os.path.join(state if os.path.isabs(state) else os.path.expanduser("~/.local/state"), "cavetrio")
