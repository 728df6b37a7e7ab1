"""The server behind `cavetrio mcp`."""

import sys

if sys.platform != "linux":
    from ...other_systems import refuse

    refuse()
