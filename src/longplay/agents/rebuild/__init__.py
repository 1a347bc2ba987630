"""`longplay exclude` and `longplay rebuild` run `reward` and the learners again from a restore point."""
