"""This stage trains each policy on the examples, and cuts its snapshots."""
