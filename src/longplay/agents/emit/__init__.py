"""The agent `emit` writes the public reward records."""
