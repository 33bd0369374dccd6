"""The command of every pod, `python -m train_entry`."""

import signal
import sys

if __name__ == "__main__":
    # A container's first process ignores SIGTERM until it has a handler, and the import below takes a moment.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))

    from train_entry.commands.pod import main

    sys.exit(main())
