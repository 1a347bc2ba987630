"""This package connects an agent to Faust, aiokafka and RocksDB. A simulation can take its place."""
