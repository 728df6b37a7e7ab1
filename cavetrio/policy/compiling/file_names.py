"""Tells by its name that a missing write grant was meant for a file, so that no folder takes its place."""

from __future__ import annotations

import os
from functools import cache

from ...errors import PolicyError
from ..language.globs import Glob
from ..language.model import Rule
from .guard_defaults import ENV_FILES, RUN_BY_HOST, SECRETS

# Left out are the endings that folders have too, such as .d, .db, .js and .parquet.
_ENDINGS = (
    *(".csv", ".tsv", ".txt", ".md", ".log", ".json", ".jsonl", ".yaml", ".yml", ".toml", ".ini", ".xml"),
    *(".html", ".pdf", ".xlsx", ".docx", ".png", ".jpg", ".svg", ".zip", ".tar", ".gz", ".pkl", ".npy"),
    *(".sqlite", ".sqlite3", ".duckdb", ".py", ".sh", ".pem"),
)
_GUARDED_FOLDERS = (
    *(".ssh", ".gnupg", ".aws", ".azure", ".password-store", "/gcloud", "/keyrings"),
    *("/hooks", "/fish", "/autostart", "/systemd", "/*"),
)


def check_missing_grant(rule: Rule) -> None:
    """Raises if a write grant names nothing, and its name is plainly a file's."""
    real = os.path.realpath(rule.value)
    if not os.path.exists(real) and (_looks_like_a_file(rule.value) or _looks_like_a_file(real)):
        message = f"{rule.origin}: write names {rule.value!r}, which looks like a file and does not exist"
        hint = "Make the file, or grant its folder so that a call can. If it is to be a folder, make that."
        raise PolicyError("cave_sandbox_profile_invalid", message, hint)


def _looks_like_a_file(path: str) -> bool:
    return path.lower().endswith(_ENDINGS) or any(glob.matches(path.split("/")) for glob in _guarded_files())


@cache
def _guarded_files() -> list[Glob]:
    """The default guards that name a file, in any folder. A `**` inside one stands for a single name here."""
    patterns = (each for each in (*SECRETS, *ENV_FILES, *RUN_BY_HOST) if not each.endswith(_GUARDED_FOLDERS))
    return [Glob(["**", *pattern.replace("**", "*").split("/")]) for pattern in patterns]
