"""From the JSON of a context and its candidates to hashed and scaled features."""
