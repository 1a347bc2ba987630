"""This package reads log files of any kind and any size, as events in order of time."""

import signal
import sys

from longplay.files.log import BATCH_RECORDS, Log, open_log

__all__ = ["BATCH_RECORDS", "Log", "open_log"]

if sys.platform != "win32":
    # Importing polars makes system calls resume after Ctrl-C, so that a thread that waits would never see it.
    signal.siginterrupt(signal.SIGINT, True)
