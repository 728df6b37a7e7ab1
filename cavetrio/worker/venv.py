"""Makes a session's virtual environment, and points programs at it."""

from __future__ import annotations

import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping

    from ..wire.venv import Venv


def make_venv(venv: Venv) -> bool:
    """Make it unless it is there, and say whether it now is. With no room, the host's Python serves."""
    folder = venv["folder"]
    if os.path.isdir(folder):
        return True
    draft = f"{folder}.{os.urandom(4).hex()}"  # another part of the session may be making it too
    try:
        _write(venv, draft)
        os.rename(draft, folder)
    except OSError:
        import shutil

        shutil.rmtree(draft, ignore_errors=True)
    return os.path.isdir(folder)


def _write(venv: Venv, top: str) -> None:
    for folder in {os.path.dirname(name) for name in venv["files"]} - {""}:
        os.makedirs(f"{top}/{folder}")
    for name, content in venv["files"].items():
        mode = 0o755 if name.startswith("bin/") else 0o644
        with open(os.open(f"{top}/{name}", os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            file.write(content)
    for name, target in venv["symlinks"].items():
        os.symlink(target, f"{top}/{name}")
    for name, target in venv["hard_links"].items():
        os.link(f"{top}/{target}", f"{top}/{name}")


def venv_variables(venv: Venv, variables: Mapping[str, str]) -> dict[str, str]:
    """Those of the variables that change, for programs that are to use the environment.

    VIRTUAL_ENV stays unset, or uv and Poetry would take this one in place of a project's own.
    """
    if not venv["leads_path"]:
        return {}
    changed = {"PATH": f"{venv['folder']}/bin:{variables['PATH']}"}
    if paths := variables.get("PYTHONPATH"):  # there, the host's libraries would hide newer ones
        changed["PYTHONPATH"] = ":".join(each for each in paths.split(":") if each not in venv["libraries"])
    return changed
