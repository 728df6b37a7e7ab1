# The default, and the start of every other policy: a call gets its sources, the interpreter and an
# empty workspace. No host files, no network, no credentials, and the default limits.

# Shells and build tools start other programs, so commands may. Tools and sessions may not.
# A policy that sets `subprocesses` at its top level sets it for commands too.
commands:
  subprocesses: true
