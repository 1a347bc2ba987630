"""Where records come from and go to: topics and log files."""
