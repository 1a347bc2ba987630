"""The types of events, results and packed records, with their stored formats and migrations."""
