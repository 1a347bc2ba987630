"""The checks of what a verdict assumes. docs/verdicts.md lists the assumptions."""
