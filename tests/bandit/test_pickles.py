import hashlib
import hmac
import pickle

import numpy as np
import pytest
import river

from longplay.bandit.pickles import ReadOnlyModel, pickle_signed, unpickle_signed
from longplay.schemas.errors import FormatError

KEY = b"k" * 16
MODEL = {"a line end\n": 1}


def as_release_0_2_signed_it(model):
    data = pickle.dumps(model, protocol=5)
    return np.frombuffer(hmac.digest(KEY, data, hashlib.sha256) + data, np.uint8)


@pytest.mark.parametrize("load", [unpickle_signed, ReadOnlyModel])
@pytest.mark.parametrize(("made_by", "read_by"), [("0.27", "0.28"), ("0.28", "0.27"), (None, "0.28")])
def test_a_model_of_another_river_is_refused_with_the_version_to_install(monkeypatch, load, made_by, read_by):
    monkeypatch.setattr(river, "__version__", f"{made_by}.0")
    signed = pickle_signed(MODEL, KEY) if made_by else as_release_0_2_signed_it(MODEL)
    monkeypatch.setattr(river, "__version__", f"{read_by}.0")
    needed = made_by or "0.27"
    with pytest.raises(FormatError, match=rf"made by river {needed}, .* has river {read_by}, .*'river=={needed}\.\*'"):
        load(signed, KEY)
    monkeypatch.setattr(river, "__version__", f"{needed}.3")
    assert unpickle_signed(signed, KEY) == MODEL
