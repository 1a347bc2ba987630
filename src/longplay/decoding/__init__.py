"""This package turns a record in JSON, Avro or Protobuf, of any shape, into events of longplay's own shape."""
