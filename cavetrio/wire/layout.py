"""The places that the sandbox itself provides, as a worker sees them."""

# One size-capped filesystem, so that a temporary file can be renamed into the workspace.
SCRATCH = "/cavetrio"
WORKSPACE = "/cavetrio/workspace"
HOME = "/cavetrio/home"
TEMPORARY = "/cavetrio/tmp"
# Further folders of that filesystem, and where they are shown.
SHARED_FOLDERS = {"/tmp": "/cavetrio/.tmp", "/var/tmp": "/cavetrio/.var-tmp", "/dev/shm": "/cavetrio/.shm"}

# The process name of a session's sleeping copy, by which its cell knows to spare it.
SAVED_STATE = "cavetrio-saved"
HOST_NAME = "cavetrio"
# On a cell's own loopback: where the keeper sends connections that the supervisor is to serve.
GATE_PORT = 1
