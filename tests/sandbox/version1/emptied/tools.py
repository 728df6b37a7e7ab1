from cavetrio import tool


@tool
def reader(path: str) -> None:
    open(path, "w").close()


@tool
def writer(path: str) -> None:
    open(path, "w").close()


@tool
def fetcher() -> None:
    pass
