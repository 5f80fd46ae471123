"""The entry point of the `hopejax` command, which handles Ctrl-C before any slow import."""

import gc
import os
import signal
import sys
from typing import NoReturn


def main() -> NoReturn:
    """Runs the command in `sys.argv`, and exits with its status."""
    # A KeyboardInterrupt during the import of an extension module is lost or becomes another error.
    previous_handler = signal.getsignal(signal.SIGINT)
    if previous_handler is signal.default_int_handler:
        signal.signal(signal.SIGINT, lambda signal_number, _frame: os._exit(128 + signal_number))
    # Imports create many objects and almost no garbage. Freezing the objects exempts them from all
    # later collections, including those at exit.
    gc.disable()
    from hopejax.commands import dispatch

    argv = sys.argv[1:]
    dispatch.import_command(dispatch.get_command_name(argv))
    gc.freeze()
    gc.enable()
    signal.signal(signal.SIGINT, previous_handler)
    dispatch.main(argv)
