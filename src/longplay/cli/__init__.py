"""The `longplay` command."""
