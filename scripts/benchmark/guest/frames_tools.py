import frames

from cavetrio import tool

totals = tool(frames.totals)
spread = tool(frames.spread)
