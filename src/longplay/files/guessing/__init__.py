"""What `longplay init` guesses of a log."""
