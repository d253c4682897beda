import asyncio

import pytest

from snapshot.errors import StoreError
from snapshot.stores import open_store
from substrate.errors import SetupError
from substrate.storage.backend import connect_redis

PASSWORDS = (
    "hunter2/x+w==",
    "hunter2?x",
    "hunter2?x=",
    "hunter2#x",
    "hunter2/?#",
    "x@hunter2/x",
    "[hunter2]",
)


@pytest.mark.parametrize("password", PASSWORDS)
def test_no_piece_of_a_password_that_was_not_escaped_is_shown(password):
    with pytest.raises(SetupError, match="Redis URL is not valid") as refusal:
        asyncio.run(connect_redis(f"redis://:{password}@127.0.0.1:1"))
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize("scheme", ["s3", "https"])
def test_keys_in_a_stores_url_are_refused_unseen(scheme):
    with pytest.raises(StoreError, match="AWS_SECRET_ACCESS_KEY") as refusal:
        open_store(f"{scheme}://id:hunter2/x@127.0.0.1/prefix")
    assert "hunter2" not in str(refusal.value)
