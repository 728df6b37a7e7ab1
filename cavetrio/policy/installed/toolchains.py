"""Every toolchain that a policy can name: where it is installed, and which of its files are public."""

from __future__ import annotations

from typing import NamedTuple


class Location(NamedTuple):
    """One folder of a toolchain. Patterns start at that folder, and each name in them may have one `*`."""

    # Where it may be: a path, which may start with `~` or `$VARIABLE`; or `which:PROGRAM/..`, which starts at
    # the real file of a program on the host's PATH.
    places: tuple[str, ...]
    marker: str  # what tells it from any other folder
    public: tuple[str, ...]  # "" is the whole folder
    private: tuple[str, ...] = ()  # within `public`, what may hold a login
    # Folders for PATH. Of a `{version}`, the one on the host's PATH is taken, or the default, or the newest.
    programs: tuple[str, ...] = ()
    default: str | None = None  # the file that names the default version, or the symlink to it
    is_fallback: bool = False  # its programs come after the system's
    variable: str | None = None  # set to the folder
    takes_all: bool = False  # every one of `places`, and not just the first


CONDA_PARTS = (
    *("bin", "sbin", "lib", "lib64", "libexec", "include", "share", "ssl", "go", "compiler_compat"),
    *("*-conda-linux-gnu", "etc/fonts"),
)
_CONDA_HOMES = (
    *(
        "$CONDA_EXE/../..",
        "$MAMBA_ROOT_PREFIX",
        "~/miniforge3",
        "~/miniconda3",
        "~/anaconda3",
        "~/mambaforge",
    ),
    *("~/micromamba", "~/.local/share/mamba", "~/.conda", "/opt/conda"),
)
_JDK_LOGINS = ("conf/management/jmxremote.password", "jre/lib/management/jmxremote.password")
_MAVEN_LOGINS = ("conf/settings*",)
_GRADLE_LOGINS = ("gradle.properties", "init.d/*.gradle", "init.d/*.kts")


def _within(folder: str, patterns: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(f"{folder}/{pattern}" for pattern in patterns)


def _in_data(*names: str) -> tuple[str, ...]:
    return tuple(f"{data}/{name}" for name in names for data in ("$XDG_DATA_HOME", "~/.local/share"))


def _version_manager(*places: str) -> Location:
    """asdf's layout. Its shims read the host's settings, so the programs are on PATH themselves."""
    logins = ("etc/npmrc", "pip.conf", "etc/gemrc", *_JDK_LOGINS, *_MAVEN_LOGINS, *_GRADLE_LOGINS)
    private = _within("installs/*/*", (*logins, *_within("*", _MAVEN_LOGINS)))
    return Location(places, "installs", ("installs",), private, ("installs/*/{version}/bin",))


TOOLCHAINS: dict[str, tuple[Location, ...]] = {
    "rustup": (
        Location(
            ("$RUSTUP_HOME", "~/.rustup"),
            "toolchains",
            ("toolchains", "settings.toml", "update-hashes"),
            variable="RUSTUP_HOME",
        ),
        # CARGO_HOME stays unset, so that the registry's cache is in the call's own home.
        Location(("$CARGO_HOME", "~/.cargo"), "bin/cargo", ("bin",), programs=("bin",)),
    ),
    "nvm": (
        Location(
            ("$NVM_DIR", "~/.nvm", "$XDG_CONFIG_HOME/nvm", "~/.config/nvm"),
            "versions/node",
            ("versions", "alias", "nvm.sh", "nvm-exec"),
            ("versions/node/*/etc/npmrc",),
            ("versions/node/{version}/bin",),
            default="alias/default",
            variable="NVM_DIR",
        ),
    ),
    "fnm": (
        Location(
            ("$FNM_DIR", *_in_data("fnm"), "~/.fnm"),
            "node-versions",
            ("node-versions",),
            ("node-versions/*/installation/etc/npmrc",),
            ("node-versions/{version}/installation/bin",),
            default="aliases/default",
        ),
    ),
    "bun": (Location(("$BUN_INSTALL", "~/.bun"), "bin/bun", ("bin",), programs=("bin",)),),
    "deno": (Location(("$DENO_INSTALL", "~/.deno"), "bin/deno", ("bin/deno",), programs=("bin",)),),
    "pyenv": (
        Location(
            ("$PYENV_ROOT", "~/.pyenv"),
            "versions",
            ("versions", "version", "shims", "libexec", "pyenv.d"),
            ("versions/*/pip.conf", "versions/*/envs/*/pip.conf"),
            ("shims", "libexec"),
            is_fallback=True,  # a shim is slow, and fails if the chosen version lacks its program
            variable="PYENV_ROOT",
        ),
    ),
    "uv": (
        Location(
            ("which:uv/..", "~/.local/bin", "~/.cargo/bin"),
            "uv",
            ("uv", "uvx"),
            programs=("",),
            is_fallback=True,
        ),
        Location(
            ("$UV_PYTHON_INSTALL_DIR", *_in_data("uv/python")),
            "*/bin/python3",
            ("",),
            ("*/pip.conf",),
            variable="UV_PYTHON_INSTALL_DIR",
        ),
    ),
    # Not a whole environment: etc/conda and conda-meta hold its variables, and its channels' tokens.
    "conda": (
        Location(("$CONDA_PREFIX",), "conda-meta", CONDA_PARTS, programs=("bin",), variable="CONDA_PREFIX"),
        Location(
            (*_CONDA_HOMES, *(f"{home}/envs/*" for home in _CONDA_HOMES)),
            "conda-meta",
            CONDA_PARTS,
            takes_all=True,
        ),
    ),
    "go": (
        Location(("$GOROOT", "which:go/../..", "/usr/local/go"), "pkg/tool", ("",), programs=("bin",)),
        Location(("$GOPATH", "~/go"), "pkg/mod", ("bin",), programs=("bin",), is_fallback=True),
    ),
    "java": (
        Location(("$JAVA_HOME",), "bin/java", ("",), _JDK_LOGINS, ("bin",), variable="JAVA_HOME"),
        Location(("which:java/../..",), "lib/jvm.cfg", ("",), _JDK_LOGINS, ("bin",)),
    ),
    "maven": (
        Location(
            ("$MAVEN_HOME", "$M2_HOME", "which:mvn/../.."), "bin/m2.conf", ("",), _MAVEN_LOGINS, ("bin",)
        ),
    ),
    "gradle": (
        Location(
            ("$GRADLE_HOME", "which:gradle/../.."), "lib/gradle-launcher*", ("",), _GRADLE_LOGINS, ("bin",)
        ),
    ),
    "sdkman": (
        Location(
            ("$SDKMAN_DIR", "~/.sdkman"),
            "candidates",
            ("candidates",),
            (
                *_within("candidates/java/*", _JDK_LOGINS),
                *_within("candidates/maven/*", _MAVEN_LOGINS),
                *_within("candidates/mvnd/*/mvn", _MAVEN_LOGINS),
                *_within("candidates/gradle/*", _GRADLE_LOGINS),
                "candidates/tomcat/*/conf",
            ),
            ("candidates/*/{version}/bin",),
        ),
    ),
    "rbenv": (
        Location(
            ("$RBENV_ROOT", "~/.rbenv"),
            "versions",
            ("versions",),
            ("versions/*/etc/gemrc",),
            ("versions/{version}/bin",),
            default="version",
        ),
    ),
    "ghcup": (Location(("~/.ghcup",), "ghc", ("bin", "ghc", "hls"), programs=("bin",)),),
    "dotnet": (
        Location(
            ("$DOTNET_ROOT", "which:dotnet/..", "~/.dotnet"),
            "host/fxr",
            ("dotnet", "host", "sdk", "sdk-manifests", "shared", "packs", "templates"),
            programs=("",),
            variable="DOTNET_ROOT",
        ),
    ),
    "cuda": (
        Location(("$CUDA_HOME", "/usr/local/cuda"), "bin/nvcc", ("",), programs=("bin",), is_fallback=True),
    ),
    "asdf": (_version_manager("$ASDF_DATA_DIR", "~/.asdf"),),
    "mise": (_version_manager("$MISE_DATA_DIR", *_in_data("mise")),),
}

# What people write when they mean one of those.
OTHER_NAMES = {
    **dict.fromkeys(("rust", "cargo", "rustc"), "rustup"),
    **dict.fromkeys(("node", "nodejs", "npm"), "nvm"),
    **dict.fromkeys(("mamba", "micromamba", "miniconda", "anaconda"), "conda"),
    **dict.fromkeys(("jdk", "jvm"), "java"),
    "python": "pyenv",
    "golang": "go",
    "mvn": "maven",
    "ruby": "rbenv",
    "haskell": "ghcup",
}
