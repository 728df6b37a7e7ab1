"""What is denied or read-only unless that very path is granted. Each glob matches in any folder."""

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
}

# These match no folder, since `.env` is also a common name for a virtual environment.
ENV_FILES = {
    ".env": "an application's keys",
    ".env[._-]*": "the same for one stage, as in .env.local",
    "*.env": "the same, as in production.env",
    ".env/*": "the same, kept in a folder",
}

# An environment file with one of these words in its name is meant to be shared.
PUBLIC_WORDS = frozenset({"example", "sample", "template", "dist"})

# These only look like environment files: Go's settings, and the top of a virtual environment.
PUBLIC_NAMES = frozenset({"go.env", "pyvenv.cfg", ".gitignore", ".lock", "CACHEDIR.TAG"})

RUN_BY_HOST = {
    "cavetrio.lock": "says which sources and policy may run",
    ".git/hooks": "Git runs them",
    ".git/hooks/*": "a hook is often a link to a script in the project",
    ".git/config": "names programs that Git runs",
    ".git/config.worktree": "more of Git's configuration",
    ".git/commondir": "says where Git finds its configuration",
    ".git/modules/**/hooks": "a submodule's hooks",
    ".git/modules/**/hooks/*": "a submodule's linked hooks",
    ".git/modules/**/config": "a submodule's configuration",
    ".git/**/worktrees/*/config.worktree": "a worktree's configuration",
    ".git/**/worktrees/*/commondir": "says where a worktree finds its configuration",
    ".git/worktrees/*/modules/**/hooks": "the hooks of a worktree's submodule",
    ".git/worktrees/*/modules/**/config": "the configuration of a worktree's submodule",
    ".gitconfig": "names programs that Git runs",
    ".config/git/config": "names programs that Git runs",
    ".hg/hgrc": "names programs that Mercurial runs",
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
    ".mcp.json": "agents start the servers that it lists",
}

# These match no folder.
POINTER_FILES = {
    ".git": "in a submodule or worktree, says where Git finds its hooks and configuration",
}
