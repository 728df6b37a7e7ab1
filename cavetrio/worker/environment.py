"""Gives a call's or a session's `env=` effect in an interpreter that has already started, or refuses it."""

from __future__ import annotations

import _locale
import io
import os
import re
import sys
import time
import warnings
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

from .channel import refusal
from .native_threads import loaded_libraries

# What is read as a process starts, and cannot be changed afterwards.
_OF_THE_INTERPRETER = {
    "PYTHON" + name
    for name in """
        HASHSEED HOME OPTIMIZE DEBUG VERBOSE DEVMODE MALLOC MALLOCSTATS TRACEMALLOC PROFILEIMPORTTIME
        PYCACHEPREFIX PLATLIBDIR USERBASE NODEBUGRANGES WARNDEFAULTENCODING PERFSUPPORT INTMAXSTRDIGITS
        _CPU_COUNT _GIL _JIT _FROZEN_MODULES _PERF_JIT_SUPPORT _CONTEXT_AWARE_WARNINGS _THREAD_INHERIT_CONTEXT
    """.split()  # noqa: SIM905
}
_OF_THE_C_LIBRARY = (
    "LD_PRELOAD",
    "LD_LIBRARY_PATH",
    "LD_AUDIT",
    "LD_BIND_",
    "LD_DEBUG",
    "GLIBC_TUNABLES",
    "MALLOC_",
)
_THREAD_POOLS = ("libgomp", "libomp", "libiomp", "openblas", "libmkl", "libblis")
_OF_NATIVE_LIBRARIES = {  # by the start of the variable's name: parts of the libraries' file names
    ("OMP_", "GOMP_", "KMP_", "OPENBLAS_", "GOTO_", "MKL_", "BLIS_"): _THREAD_POOLS,
    ("NPY_",): ("_multiarray_umath",),
    ("ARROW_", "JE_ARROW_", "MIMALLOC_"): ("libarrow",),
    ("_RJEM_",): ("polars",),
    ("OPENSSL_CONF", "OPENSSL_MODULES"): ("libcrypto",),
}
_PACKAGES = {
    "tf": "tensorflow",
    "pytorch": "torch",
    "opencv": "cv2",
    "xla": "jaxlib",
}  # by a variable's prefix
# Libraries look at these as they load, but also whenever it matters.
_READ_AGAIN = {"PATH", "HOME", "USER", "LOGNAME", "SHELL", "TERM", "PWD", "LANGUAGE"}


class _CannotApply(Exception):
    """The error for a variable that can no longer take effect. Its text says why."""


class EnvironmentVariables:
    """A record of the variables that the template has read, against which a request's are checked."""

    def __init__(self) -> None:
        self._readers: dict[str, str] = {}  # by variable, a module that read it while the template loaded
        self._native_code: dict[
            str, set[str]
        ] = {}  # paths, by the first word of a package's or library's name

    def note_native_code(self) -> None:
        """Note the native code that the template has loaded. Nothing shows which variables it has read."""
        for name, module in list(sys.modules.items()):
            path = vars(module).get("__file__") if type(module) is ModuleType else None  # not a lazy one
            if str(path).endswith(".so") and name.partition(".")[0] not in sys.stdlib_module_names:
                self._native_code.setdefault(_first_word(name), set()).add(str(path))
        for path in loaded_libraries(".so") if self._native_code else ():
            if (name := os.path.basename(path)).startswith("lib"):
                self._native_code.setdefault(_first_word(name.removeprefix("lib")), set()).add(path)

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Note which variables are looked up by name in the block."""
        kind: Any = type(os.environ)
        look_up, list_names = kind.__getitem__, kind.__iter__
        listed: dict[int, str] = {}  # the very objects that a listing gave, as a copy looks each of them up

        def note_listing(environ: Any) -> Iterator[str]:
            return (listed.setdefault(id(name), name) for name in list_names(environ))

        def note_look_up(environ: Any, name: Any) -> Any:
            frame: Any = sys._getframe(1)
            while frame.f_globals.get("__name__") in ("os", "collections.abc"):
                frame = frame.f_back
            module = str(frame.f_globals.get("__name__"))
            is_own = module.partition(".")[0] in sys.stdlib_module_names
            if isinstance(name, str) and not (is_own or id(name) in listed):
                self._readers.setdefault(name, module)
            return look_up(environ, name)

        kind.__getitem__, kind.__iter__ = note_look_up, note_listing
        try:
            yield
        finally:
            kind.__getitem__, kind.__iter__ = look_up, list_names

    def apply(self, request: dict[str, Any]) -> bytes | None:
        """Set the request's variables. Returns a refusal if one can no longer take effect."""
        if not request["env"]:
            return None
        changed = {name: value for name, value in request["env"].items() if os.environ.get(name) != value}
        os.environ.update(changed)
        for name, value in changed.items():
            try:
                if name in _APPLIERS:
                    _APPLIERS[name](value)
                elif name not in _READ_AGAIN:
                    self._check(name, request.get("credentials", ()))
            except _CannotApply as cause:
                return refusal("env", f"env[{name!r}] cannot take effect: {cause}")
        return None

    def _check(self, name: str, credentials: Collection[str]) -> None:
        if name in _OF_THE_INTERPRETER or name.startswith(_OF_THE_C_LIBRARY):
            raise _CannotApply("it is read only as the interpreter starts")
        if name in self._readers and name not in credentials:  # the policy's env is no place for a secret
            raise _CannotApply(f"{self._readers[name]} read it when it was imported, ahead of all calls")
        for starts, libraries in _OF_NATIVE_LIBRARIES.items():
            if name.startswith(starts) and (loaded := loaded_libraries(*libraries)):
                raise _CannotApply(
                    f"{os.path.basename(min(loaded))} read it when it was loaded, ahead of all calls"
                )
        word = _first_word(name)
        for path in self._native_code.get(_PACKAGES.get(word, word), ()) if "_" in name else ():
            if name not in credentials and _mentions(path, name):
                raise _CannotApply(f"{os.path.basename(path)} reads it, and was loaded ahead of all calls")


def _first_word(name: str) -> str:
    return re.split("[-_.]", name.lstrip("_"))[0].lower()


def _mentions(path: str, name: str) -> bool:
    import mmap

    try:
        with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as code:
            return code.find(os.fsencode(name)) >= 0
    except (OSError, ValueError):
        return True


def _set_locale(_: str) -> None:
    """Set the locale as Python does at its start, taking a plain or a missing one for UTF-8."""
    before = _locale.setlocale(_locale.LC_CTYPE)
    try:
        if _locale.setlocale(_locale.LC_CTYPE, "") in ("C", "POSIX"):
            _locale.setlocale(_locale.LC_CTYPE, before)
    except _locale.Error:  # type: ignore[attr-defined]
        return
    if _locale.nl_langinfo(_locale.CODESET).upper() != sys.getfilesystemencoding().upper():
        raise _CannotApply("the interpreter chooses its encoding only as it starts")


def _set_utf8_mode(value: str) -> None:
    if value == "1" and sys.getfilesystemencoding() != "utf-8":
        raise _CannotApply("the interpreter chooses its encoding only as it starts")


def _set_up_streams(_: str) -> None:
    """Reconfigure the standard streams in place, as libraries hold these objects."""
    encoding, _, errors = os.environ.get("PYTHONIOENCODING", "").partition(":")
    is_unbuffered = bool(os.environ.get("PYTHONUNBUFFERED"))
    try:
        "".encode(encoding or "utf-8")
    except LookupError as error:
        raise _CannotApply(error) from None
    for stream in filter(None, (sys.__stdout__, sys.__stderr__)):
        raw = io.FileIO(stream.fileno(), "w", closefd=False)
        keeps_errors = stream is sys.__stderr__ or not (encoding or errors)
        io.TextIOWrapper.__init__(
            stream,
            raw if is_unbuffered else io.BufferedWriter(raw),
            encoding or stream.encoding,
            stream.errors if keeps_errors else errors or "strict",
            line_buffering=True,
            write_through=is_unbuffered,
        )


def _extend_path(value: str) -> None:
    if value:
        standard = sys.path.index(os.path.dirname(os.__file__))
        sys.path[standard:standard] = map(os.path.abspath, value.split(":"))  # after the entry's own folder


def _filter_warnings(value: str) -> None:
    warnings._processoptions(filter(None, value.split(",")))  # type: ignore[attr-defined]


def _enable_faulthandler(value: str) -> None:
    import faulthandler

    if value:
        faulthandler.enable()


def _forget_temporary_folder(_: str) -> None:
    if tempfile := sys.modules.get("tempfile"):
        tempfile.tempdir = None  # type: ignore[attr-defined]


def _reset_zone_path(_: str) -> None:
    if zoneinfo := sys.modules.get("zoneinfo"):
        zoneinfo.reset_tzpath()


_APPLIERS: dict[str, Callable[[str], None]] = {
    "TZ": lambda _: time.tzset(),
    "TZDIR": lambda _: time.tzset(),
    **dict.fromkeys(("LC_ALL", "LC_CTYPE", "LANG"), _set_locale),
    **dict.fromkeys(("TMPDIR", "TEMP", "TMP"), _forget_temporary_folder),
    "PYTHONUTF8": _set_utf8_mode,
    **dict.fromkeys(("PYTHONIOENCODING", "PYTHONUNBUFFERED"), _set_up_streams),
    "PYTHONPATH": _extend_path,
    "PYTHONWARNINGS": _filter_warnings,
    "PYTHONFAULTHANDLER": _enable_faulthandler,
    "PYTHONTZPATH": _reset_zone_path,
}
