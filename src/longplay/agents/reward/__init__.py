"""The agent `reward` merges the outcomes of all shards, and turns them into rewards and examples."""
