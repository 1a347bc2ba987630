"""Log files of any kind and any size, read as events in order of time."""

from longplay.streams.logs.log import BATCH_RECORDS, Log
from longplay.streams.logs.opening import open_log

__all__ = ["BATCH_RECORDS", "Log", "open_log"]
