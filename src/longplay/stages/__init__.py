"""The pipeline as deterministic folds: no Kafka, no clock and no unseeded randomness."""
