"""The two runners of the stages: embedded, and Faust agents on Kafka."""
