"""This package connects to Kafka, logs in, and explains the broker's errors."""
