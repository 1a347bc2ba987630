"""This package turns the JSON of a context and its candidates into hashed and scaled features."""
