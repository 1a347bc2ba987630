"""The migrations from format 2, which release 0.2 wrote, to format 3."""

from longplay.schemas.migrations.evidence_from_format_2 import with_evidence
from longplay.schemas.migrations.plain_values import Fields, ReadArray


def learn_checkpoint(fields: Fields, read: ReadArray) -> Fields:
    """Migrates a learner's checkpoint, whose evidence was of single slots and not of whole decisions."""
    return fields | {
        "judge": with_evidence(fields["judge"], read),
        "missing": _missing_inputs(fields.get("missing", {})),
    }


def _missing_inputs(missing: Fields) -> Fields:
    """Migrates the counts of absent inputs, each of which had been looked for only until it first came."""
    absences = {}
    for key, count in missing.get("unseen", {}).items():
        absences[key] = {"seen": 1} if count is None else {"run": count}
    return missing | {"absences": absences}
