"""The agent `intake` validates the input topics, and writes each event to its shard of `internal.events`."""
