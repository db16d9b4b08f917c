"""The entry point of the `whip` command."""

import gc
import sys


def run() -> None:
    # Most commands take about 0.1 s, and the default threshold would spend much of that on collections during imports.
    gc.set_threshold(50_000)
    from whip.cli.main import main

    sys.exit(main())


if __name__ == "__main__":
    run()
