"""All in a worker's state folder can be rebuilt from Kafka, except a generated signing key."""

import fcntl
import logging
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from longplay.config.settings import WorkerSettings
from longplay.schemas.errors import LongplayError

log = logging.getLogger(__name__)


def stored_name(agent: str) -> str:
    """Returns the name under which an agent's checkpoint log and state folder are stored.

    That of `reward` is "join": release 0.1 ran the join and the rewards in one agent of that name, and `reward` goes on
    from what it stored.
    """
    return "join" if agent == "reward" else agent


@contextmanager
def agent_folder(state_dir: Path, agent: str, topic_id: str) -> Iterator[Path]:
    """Locks an agent's folder. Its name has the checkpoint log's topic id, so no other namespace can share it."""
    folder = state_dir / f"{stored_name(agent)}-{topic_id}"
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise LongplayError(f"Another worker runs {agent} in {state_dir}. Give each its own --state-dir.") from None
        yield folder


def has_signing_key(settings: WorkerSettings) -> bool:
    return bool(settings.signing_key) or (settings.state_dir / "signing-key").exists()


def existing_signing_key(settings: WorkerSettings) -> bytes:
    """Returns the key for a process that only reads models. If there is none, a random key that verifies nothing."""
    path = settings.state_dir / "signing-key"
    if settings.signing_key:
        return settings.signing_key.encode()
    return path.read_bytes().strip() if path.exists() else secrets.token_bytes()


def signing_key(settings: WorkerSettings) -> bytes:
    """Returns the operator's key, or else one that is made once and kept in the state folder."""
    if settings.signing_key:
        return settings.signing_key.encode()
    path = settings.state_dir / "signing-key"
    log.warning(
        "Stock river models are signed with the key in %s. Without that file their state cannot be loaded. Copy its"
        " text to [worker] signing_key on every worker.",
        path,
    )
    settings.state_dir.mkdir(parents=True, exist_ok=True)
    with path.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # or of two workers that start together, one would replace the other's key
        if not path.exists():
            draft = path.with_suffix(".draft")
            draft.touch(mode=0o600)
            draft.write_text(secrets.token_hex(32))
            draft.replace(path)
    return path.read_bytes().strip()
