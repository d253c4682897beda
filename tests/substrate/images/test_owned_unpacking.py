import pytest

from substrate.errors import ImageError
from substrate.images import layers, owned_unpacking
from substrate.images.limits import Limits
from substrate.system import subordinate_ids
from tests.support.registry import entry, layer


def test_a_layer_is_unpacked_in_another_process_as_it_would_be_here(tmp_path, monkeypatch):
    monkeypatch.setattr(subordinate_ids, "prefix", lambda: ("env",))
    (archive := tmp_path / "layer").write_bytes(layer({}, entry("program", b"text", mode=0o4711)))
    for name in ("whole", "refused"):
        (tmp_path / name).mkdir()
    owned_unpacking.unpack([archive], [], tmp_path / "whole", Limits())
    program = tmp_path / "whole" / layers.FILES / "program"
    assert (program.read_bytes(), program.stat().st_mode) == (b"text", 0o104711)
    with pytest.raises(ImageError, match=r"^it is larger than the limit"):
        owned_unpacking.unpack([archive], [], tmp_path / "refused", Limits(size=1))
