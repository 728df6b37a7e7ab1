"""A home folder with small imitations of the toolchains, in their real layouts."""

import os

from cavetrio.policy.installed.toolchains import TOOLCHAINS
from tests.support import write_files

SECRET = "hunter2-not-real"
PLAIN_MAVEN_SETTINGS = """<settings xmlns="http://maven.apache.org/SETTINGS/1.2.0">
<servers><!-- <server><password>repopwd</password></server> --></servers></settings>"""
MAVEN_LOGIN = f"<settings><servers><server><password>{SECRET}</password></server></servers></settings>"
# By toolchain: the program that it puts on PATH, other files that it needs, and the files with its logins.
LAYOUTS = {
    "rustup": (
        ".cargo/bin/cargo",
        [".rustup/toolchains/stable/lib/std", ".rustup/settings.toml"],
        [".cargo/credentials.toml", ".cargo/config.toml", ".cargo/registry/src/private/lib.rs"],
    ),
    "nvm": (
        ".nvm/versions/node/v20.1.0/bin/node",
        [".nvm/nvm.sh", ".nvm/versions/node/v20.1.0/lib/npm.js", ".nvm/versions/node/v9.0.0/bin/node"],
        [".nvm/versions/node/v20.1.0/etc/npmrc", ".nvm/.npmrc", ".npmrc"],
    ),
    "fnm": (
        ".local/share/fnm/node-versions/v22.0.0/installation/bin/fnm-node",
        [],
        [".local/share/fnm/node-versions/v22.0.0/installation/etc/npmrc"],
    ),
    "bun": (".bun/bin/bun", [], [".bunfig.toml", ".bun/install/cache/private"]),
    "deno": (".deno/bin/deno", [], [".deno/bin/script-with-a-token"]),
    "pyenv": (
        ".pyenv/shims/python3.99",
        [".pyenv/versions/3.99.0/lib/os.py", ".pyenv/version"],
        [".pyenv/versions/3.99.0/pip.conf", ".pyenv/.git/config"],
    ),
    "uv": (
        ".local/bin/uvx",
        [".local/bin/uv", ".local/share/uv/python/cpython-3.99/bin/python3"],
        [".local/share/uv/credentials/credentials.toml", ".config/uv/uv.toml", ".local/bin/deploy"],
    ),
    "conda": (
        "miniforge3/envs/active/bin/samtools",
        ["miniforge3/bin/conda", "miniforge3/envs/other/libexec/git-core/git-remote-http"],
        [
            *(f"miniforge3/{each}conda-meta/history" for each in ("", "envs/active/", "envs/other/")),
            "miniforge3/envs/active/etc/conda/activate.d/env_vars.sh",
            "miniforge3/.condarc",
            "miniforge3/pkgs/urls.txt",
        ],
    ),
    "go": ("sdk/go/bin/go", ["sdk/go/pkg/tool/compile"], [".config/go/env", "go/pkg/mod/private/a.go"]),
    "java": ("jdk/bin/java", ["jdk/lib/modules"], ["jdk/conf/management/jmxremote.password"]),
    "maven": ("maven/bin/mvn", ["maven/bin/m2.conf"], ["maven/conf/settings.xml", ".m2/settings.xml"]),
    "gradle": (
        "gradle/bin/gradle",
        ["gradle/lib/gradle-launcher-9.jar"],
        ["gradle/init.d/repositories.gradle", ".gradle/gradle.properties"],
    ),
    "sdkman": (
        ".sdkman/candidates/kotlin/2.0/bin/kotlinc",
        [".sdkman/candidates/maven/3.9/conf/logging/simplelogger.properties"],
        [".sdkman/candidates/maven/3.9/conf/settings.xml", ".sdkman/etc/config"],
    ),
    "rbenv": (".rbenv/versions/3.3.0/bin/ruby", [], [".rbenv/versions/3.3.0/etc/gemrc", ".gem/credentials"]),
    "ghcup": (".ghcup/bin/ghc", [".ghcup/ghc/9/lib/base"], [".ghcup/config.yaml"]),
    "dotnet": (".dotnet/dotnet", [".dotnet/host/fxr/9"], [".dotnet/corefx/cryptography/x509stores/my/a.pfx"]),
    "cuda": ("cuda/bin/cuda-probe", ["cuda/bin/nvcc"], []),
    "asdf": (".asdf/installs/elixir/1.0/bin/elixir", [], [".asdf/installs/elixir/1.0/etc/npmrc"]),
    "mise": (".local/share/mise/installs/zig/1.0/bin/zig", [], [".config/mise/config.toml"]),
}
VARIABLES = {
    "CONDA_PREFIX": "miniforge3/envs/active",
    "GOROOT": "sdk/go",
    "JAVA_HOME": "jdk",
    "MAVEN_HOME": "maven",
    "GRADLE_HOME": "gradle",
    "CUDA_HOME": "cuda",
}


def write_programs(folder, names):
    """Each prints its own path in the folder."""
    write_files(folder, {name: f"#!/bin/sh\necho {name}\n" for name in names})
    for name in names:
        os.chmod(folder / name, 0o755)


def move_home(monkeypatch, home):
    """Make `home` the host's, with nothing that leads to the machine's own toolchains."""
    home.mkdir(exist_ok=True)
    for location in (location for locations in TOOLCHAINS.values() for location in locations):
        for place in (place for place in location.places if place.startswith("$")):
            monkeypatch.delenv(place[1:].partition("/")[0], raising=False)
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("PATH", "/usr/bin:/bin")
    return home


def install(monkeypatch, home, *names):
    for name in names:
        program, public, private = LAYOUTS[name]
        write_programs(home, [program, *public])
        write_files(home, {path: MAVEN_LOGIN if path.endswith(".xml") else SECRET for path in private})
    for variable, folder in VARIABLES.items():
        monkeypatch.setenv(variable, str(home / folder))
