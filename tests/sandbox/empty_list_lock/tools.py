from cavetrio import tool


@tool
def reader(path: str) -> None:
    open(path, "w").close()
