"""Log files of any kind and any size, read as events in order of time."""

from longplay.files.log import BATCH_RECORDS, Log, open_log

__all__ = ["BATCH_RECORDS", "Log", "open_log"]
