"""Tells by its name that a missing write grant was meant for a file, so that no folder takes its place."""

from __future__ import annotations

import os
from fnmatch import fnmatchcase

from ...errors import PolicyError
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
_GUARDED_FILES = [
    glob for glob in (*SECRETS, *ENV_FILES, *RUN_BY_HOST) if not glob.endswith(_GUARDED_FOLDERS)
]


def check_missing_grant(rule: Rule) -> None:
    """Raises if a write grant names nothing, and its name is plainly a file's."""
    real = os.path.realpath(rule.value)
    if not os.path.exists(real) and (_is_a_files_name(rule.value) or _is_a_files_name(real)):
        message = f"{rule.origin}: write names {rule.value!r}, which looks like a file and does not exist"
        hint = "Make the file, or grant its folder so that a call can. If it is to be a folder, make that."
        raise PolicyError("cave_sandbox_profile_invalid", message, hint)


def _is_a_files_name(path: str) -> bool:
    names = path.split("/")
    return path.lower().endswith(_ENDINGS) or any(
        fnmatchcase("/".join(names[-1 - glob.count("/") :]), glob) for glob in _GUARDED_FILES
    )
