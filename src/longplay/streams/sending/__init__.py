"""This package is the one way in which records are written to Kafka."""
