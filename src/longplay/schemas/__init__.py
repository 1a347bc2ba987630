"""The shapes of events, results, settings and the packed records between stages."""
