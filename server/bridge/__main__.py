"""The engine's process: what must be set before its slow imports."""

import gc
import signal
import sys

if __name__ == "__main__":
    # Ctrl-C and service managers signal the whole group. The server drains, and then ends us.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    gc.disable()  # until the weights load: imports make little garbage, and much to walk through
    from .worker import main

    main(int(sys.argv[1]))
