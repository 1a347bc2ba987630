"""This package puts results into words, once. The terminal, the dashboard and the study's page only draw them.

`model.py` has the data that they draw. `summary.py` builds it from a summary, and `study.py` from a study's result.
"""
