"""Long jobs, given to `python -c`. Each prints a number that depends on all of its work."""

import os
import sys

STEPS = 4_000_000
FOLDERS, FILES, SIZE = 20, 200, 4096


def compute() -> int:
    total = 0
    for step in range(STEPS):
        total += step
    return total


def churn() -> int:
    """Write, rename, stat, read and delete many small files."""
    total = 0
    for folder in map(str, range(FOLDERS)):
        os.mkdir(folder)
        for index in range(FILES):
            with open(f"{folder}/new", "wb") as file:
                file.write(bytes(SIZE))
            os.rename(f"{folder}/new", f"{folder}/{index}")
        for name in os.listdir(folder):
            with open(path := f"{folder}/{name}", "rb") as file:
                total += len(file.read()) == os.stat(path).st_size
            os.unlink(path)
        os.rmdir(folder)
    return total


if __name__ == "__main__":
    print({"compute": compute, "churn": churn}[sys.argv[1]]())
