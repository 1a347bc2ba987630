"""What a check finds. A check can be slower than the false lift that it guards against, so it has two strengths."""

from typing import NamedTuple

from longplay.schemas.alerts import Kind

PROOF_ALPHA = 0.002
"""The probability with which one check may ever prove a fault of a log that has none."""
CONFIRMING_Z = 1.7
"""How many standard errors it takes to lay a doubt to rest."""
FEWEST_USERS = 20
"""With fewer, as in one household's history, there is no telling one user from the rest."""


class Finding(NamedTuple):
    """Any finding holds a verdict back. One that is proven raises an alert too."""

    kind: Kind
    reason: str
    """It names the cause and the cure."""
    is_proven: bool
