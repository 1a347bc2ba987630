"""The world `home`: a page of shelves, its listeners, and the ranker that a team has in production."""
