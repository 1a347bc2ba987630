"""What is computed only for people: alerts on the input, cluster profiles, and the process's log."""
