"""Every suspend sends the whole image through zstd to S3, and every resume brings all of it back.

Parts are compressed and moved in parallel, with no checksums or encryption to slow them.
"""

from __future__ import annotations

import io
import os
import tarfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urlsplit

import boto3
import zstandard
from botocore.config import Config

PART_BYTES = 8 << 20
THREADS = 6


class WholeImageStore:
    def __init__(self, url: str) -> None:
        self._bucket, self._prefix = urlsplit(url).netloc, urlsplit(url).path.strip("/")
        config = Config(
            max_pool_connections=THREADS,
            request_checksum_calculation="when_required",
            response_checksum_validation="when_required",
            s3={"payload_signing_enabled": False},
        )
        self._s3 = boto3.client("s3", config=config)
        self._threads = ThreadPoolExecutor(THREADS)
        self._parts: list[tuple[str, int]] = []

    def upload(self, ram: Path, files: Path) -> int:
        with tarfile.open(ram / "files.tar", "w") as archive:
            archive.add(files, ".")
        self._parts = [
            (file.name, at) for file in ram.iterdir() for at in range(0, file.stat().st_size, PART_BYTES)
        ]

        def put(part: tuple[str, int]) -> int:
            with (ram / part[0]).open("rb") as file:
                body = zstandard.compress(os.pread(file.fileno(), PART_BYTES, part[1]), 1)
            self._s3.put_object(Bucket=self._bucket, Key=self._key(part), Body=io.BytesIO(body))
            return len(body)

        return sum(self._threads.map(put, self._parts))

    def download(self, ram: Path, files: Path) -> None:
        def get(part: tuple[str, int]) -> None:
            data = zstandard.decompress(
                self._s3.get_object(Bucket=self._bucket, Key=self._key(part))["Body"].read()
            )
            descriptor = os.open(ram / part[0], os.O_WRONLY | os.O_CREAT, 0o644)
            os.pwrite(descriptor, data, part[1])
            os.close(descriptor)

        ram.mkdir()
        list(self._threads.map(get, self._parts))
        with tarfile.open(ram / "files.tar") as archive:
            archive.extractall(files, filter="data")

    def _key(self, part: tuple[str, int]) -> str:
        return f"{self._prefix}/{part[0]}/{part[1]}"
