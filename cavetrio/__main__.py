"""The `cavetrio` program."""

import gc


def start() -> None:
    # Most of a short command's time goes on imports, whose objects the collector need not look through.
    gc.set_threshold(100_000)
    from .cli import main

    try:
        main(prog_name="cavetrio")
    finally:
        gc.freeze()  # nor take apart one by one at exit


if __name__ == "__main__":
    start()
