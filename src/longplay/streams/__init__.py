"""This package talks to Kafka: topics, connections, publishing, and the client for producers of events."""
