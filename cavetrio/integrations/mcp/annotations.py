"""What a client is told about a tool's effects. Clients skip their confirmation on the strength of it."""

from __future__ import annotations

from ...policy.compiling.plan import Plan
from ...results import Tool


def annotations_of(
    tool: Tool, plan: Plan, *, in_host_folder: bool, has_host_functions: bool
) -> dict[str, bool]:
    """Work out a tool's MCP annotations.

    One says that the tool is safe only if the tool declares it and the policy enforces it.
    """
    # Even a host that is limited to GET may open a WebSocket.
    reaches_out = bool(plan.rules.network) or (has_host_functions and plan.role != "commands")
    writes = plan.rules.side_effects and (bool(plan.rules.write) or in_host_folder)
    is_read_only = tool.effect == "read" and not writes and not reaches_out
    return {
        "read_only_hint": is_read_only,
        "destructive_hint": not is_read_only,
        "open_world_hint": reaches_out or tool.effect == "external",
    }
