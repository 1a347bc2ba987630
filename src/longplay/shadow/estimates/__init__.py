"""This package estimates what each policy would have earned: the sums, the estimators and their intervals."""
