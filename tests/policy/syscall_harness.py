"""Runs things under a filter, in a process of its own. Reads a job as JSON and prints what it saw.

Filters belong to a thread, so the thread that answers notifications starts first and stays unfiltered.
"""

import ctypes
import fcntl
import json
import os
import queue
import struct
import subprocess
import sys
import threading

libc = ctypes.CDLL(None, use_errno=True)
libc.syscall.restype = ctypes.c_long
SECCOMP, GETPPID = {"x86_64": (317, 110), "aarch64": (277, 173)}[os.uname().machine]
RECEIVE, SEND, CONTINUE = 0xC0502100, 0xC0182101, 1
ALLOW, NOTIFY, TRACE = 0x7FFF0000, 0x7FC00000, 0x7FF00000
HEARD = 4000  # an errno that only the listener gives


def raw_call(*numbers):
    result = libc.syscall(*map(ctypes.c_ulong, numbers))
    return -ctypes.get_errno() if result == -1 else result


def load(program, answer=None):
    """Loads a filter. `answer(number, args)` gives the errno for a notification, or 0 to let it continue."""
    code = ctypes.create_string_buffer(program)
    header = ctypes.create_string_buffer(struct.pack("HP", len(program) // 8, ctypes.addressof(code)))
    assert libc.prctl(38, *map(ctypes.c_ulong, (1, 0, 0, 0))) == 0  # PR_SET_NO_NEW_PRIVS
    if answer is None:
        assert libc.prctl(22, ctypes.c_ulong(2), header) == 0  # PR_SET_SECCOMP
        return
    handover = queue.Queue()
    threading.Thread(target=listen, args=(handover, answer), daemon=True).start()
    listener = raw_call(SECCOMP, 1, 8, ctypes.addressof(header))
    assert listener >= 0, listener
    handover.put(listener)


def listen(handover, answer):
    listener = handover.get()
    while True:
        notification = bytearray(80)
        try:
            fcntl.ioctl(listener, RECEIVE, notification)
            cookie, _, _, number, _, _, *args = struct.unpack("QIIiIQ6Q", notification)
            errno = answer(number, args)
            fcntl.ioctl(listener, SEND, struct.pack("QqiI", cookie, 0, -errno, 0 if errno else CONTINUE))
        except (FileNotFoundError, InterruptedError):  # a signal took the caller away
            continue


def shield(action):
    """A filter that stops every call made through the C library's `syscall`, known by its address."""
    start = ctypes.cast(libc.syscall, ctypes.c_void_p).value & 0xFFFFFFFF
    code = [(0x20, 0, 0, 8), (0x35, 0, 2, start), (0x25, 1, 0, start + 64), (6, 0, 0, action)]
    return b"".join(struct.pack("HBBI", *instruction) for instruction in [*code, (6, 0, 0, ALLOW)])


def walk(programs, calls, hear):
    """Makes each call, none of which the kernel carries out, and returns the errnos.

    The strictest action wins: ERRNO, then NOTIFY, then TRACE, which fails with no tracer, then ALLOW.
    Between two NOTIFYs the newer filter wins, and fails if it has no listener.
    """
    if os.getuid() == 0:
        os.setuid(65534)
    if hear == "allowed":
        first, *others = [shield(NOTIFY), *programs]
    else:
        first, *others = [*programs, shield(TRACE)]
    load(first, lambda number, args: HEARD)
    for program in others:
        load(program)
    assert raw_call(GETPPID) < 0, "the shield does not hold"
    return [-raw_call(number, *args) for number, args in calls]


def run(programs, notified, script):
    """Runs a shell script with a stand-in for the keeper, and returns what that had to refuse."""
    refused = []

    def answer(number, args):
        name, kind, errno = notified.get(str(number), (f"#{number}", "syscall", 38))
        if kind in ("connect", "broker"):
            return 0
        refused.append([name, *map(hex, args[:3])])
        return errno

    load(programs[0], answer)
    done = subprocess.run(["bash", "-eo", "pipefail", "-c", script], capture_output=True, text=True)
    return {"status": done.returncode, "output": done.stdout + done.stderr, "refused": refused}


if __name__ == "__main__":
    job = json.load(sys.stdin)
    job["programs"] = [bytes.fromhex(program) for program in job["programs"]]
    print(json.dumps(run(**job) if "script" in job else walk(**job)))
