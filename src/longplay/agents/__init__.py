"""Runs the stages, either embedded in one process or as Faust agents on Kafka."""
