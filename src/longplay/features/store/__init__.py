"""The feature store holds the catalogue and each user's plays, and says what was known of them at any time."""
