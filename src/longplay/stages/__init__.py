"""The pipeline as deterministic processors: no Kafka, no clock and no unseeded randomness."""
