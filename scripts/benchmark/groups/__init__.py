"""The work, in groups that can be run by name. Each is given an empty folder, and yields its work."""

from .busy import busy
from .calls import calls, interfaces, levels, mcp
from .commands import cancelling, commands, jobs
from .everyday import everyday
from .network import network
from .payloads import payloads
from .resting import memory, opening, policies
from .sessions import sessions
from .wide import wide

_CALLS = calls, commands, sessions, interfaces, busy, levels, mcp, cancelling
_REST = jobs, everyday, network, payloads
USUAL = {group.__name__: group for group in (*_CALLS, *_REST, opening, policies, memory)}
GROUPS = {**USUAL, "wide": wide}
