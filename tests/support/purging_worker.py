"""A worker for which RocksDB's hour is a second."""

from longplay.cli.main import app
from longplay.state import rocksdb

if __name__ == "__main__":
    rocksdb.PURGE_EVERY_S = 1
    app()
