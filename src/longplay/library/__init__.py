"""The functions that `longplay` exports for notebooks. Each checks its arguments, and calls the service's own code."""
