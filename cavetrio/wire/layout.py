"""The places that the sandbox itself provides, as a worker sees them."""

# One size-capped filesystem, so that a temporary file can be renamed into the workspace.
SCRATCH = "/cavetrio"
WORKSPACE = "/cavetrio/workspace"
HOME = "/cavetrio/home"
TEMPORARY = "/cavetrio/tmp"
# Further folders of that filesystem, and where they are shown.
SHARED_FOLDERS = {"/tmp": "/cavetrio/.tmp", "/var/tmp": "/cavetrio/.var-tmp", "/dev/shm": "/cavetrio/.shm"}

# Where libraries and runtimes read how much memory they may plan for, under each version of cgroups.
MEMORY_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")

# At the landlock level, the scratch space is in the host's temporary folder, under a name that starts so.
SCRATCH_PREFIX = ".cavetrio-"
BYTES_FOR_EACH_FILE = 2048  # against the disk limit: an inode costs the kernel about this much

# The process name of a session's sleeping copy, by which its cell knows to spare it.
SAVED_STATE = "cavetrio-saved"
HOST_NAME = "cavetrio"
