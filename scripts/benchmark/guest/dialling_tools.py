import dialling

from cavetrio import tool

ping = tool(dialling.ping)
download = tool(dialling.download)


@tool
def reach(port: int) -> str:
    return dialling.ping(port)[1]
