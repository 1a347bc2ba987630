"""What a check finds. A check can be slower than the false lift that it guards against, so it has two strengths."""

from typing import NamedTuple

from longplay.schemas.alerts import Kind

PROOF_ALPHA = 0.002
"""The probability with which one check may ever prove a fault of a log that has none."""
CONFIRMING_Z = 1.7
"""How many standard errors it takes to lay a doubt to rest."""
FEWEST_USERS = 20
"""The fewest users among whom one can be told from the rest. One household's history has fewer."""


class Finding(NamedTuple):
    """A doubt or a proven fault. Any finding holds a verdict back, and one that is proven raises an alert too."""

    kind: Kind
    reason: str
    """A sentence that names the cause and the cure."""
    is_proven: bool
