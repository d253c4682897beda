import hashlib

import pytest
import zstandard

from substrate.images import ImageCache
from substrate.images.inheritance import AX_RUNNER, inherit
from substrate.images.pulling import pull
from substrate.proto.control_pb2 import ActorSpec
from tests.support.registry import build_image, entry, layer, tar_of


@pytest.fixture
def load(tmp_path):
    def load(files, **config):
        reference = build_image([layer(files)], **config).save(tmp_path / "image.tar")
        return pull(ImageCache(tmp_path / "cache"), reference)

    return load


def test_a_job_idles_in_an_image_that_was_made_for_axs_runner(load):
    image = load({AX_RUNNER.lstrip("/"): b""}, entrypoint=[AX_RUNNER], cwd="/app")
    inherit(spec := ActorSpec(job=True), image, command=True)
    assert spec == ActorSpec(job=True)


def test_an_archive_with_no_command_opens(tmp_path):
    config = b'{"env":{},"user":"","cwd":"/app","format":1}'
    content = tar_of({"image.json": config}, entry("rootfs", type=b"5"), entry("rootfs/a"))
    (tmp_path / "archive").write_bytes(zstandard.compress(content))
    image = ImageCache(tmp_path / "cache").adopt(hashlib.sha256(content).hexdigest(), tmp_path / "archive")
    inherit(spec := ActorSpec(), image, command=True)
    assert spec == ActorSpec(cwd="/app")
