"""The agent `match` joins impressions to their stream ends, in one shard of `internal.events`."""
