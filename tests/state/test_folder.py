"""A worker's state folder."""

import secrets
import time
from concurrent.futures import ThreadPoolExecutor

from longplay.config.settings import WorkerSettings
from longplay.state.folder import existing_signing_key, signing_key


def test_workers_that_start_together_share_one_signing_key(tmp_path, monkeypatch):
    settings, token_hex = WorkerSettings(state_dir=tmp_path / "state"), secrets.token_hex
    monkeypatch.setattr(secrets, "token_hex", lambda size: time.sleep(0.05) or token_hex(size))
    with ThreadPoolExecutor(4) as workers:
        keys = set(workers.map(signing_key, [settings] * 4))
    assert keys == {existing_signing_key(settings)}
    assert (tmp_path / "state/signing-key").stat().st_mode & 0o777 == 0o600
