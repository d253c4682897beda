"""An object store in an S3 bucket."""

import base64
import hashlib
import os
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import boto3
import botocore.session
from botocore.awsrequest import AWSRequest
from botocore.config import Config
from botocore.exceptions import (
    BotoCoreError,
    ClientError,
    IncompleteReadError,
    NoCredentialsError,
    ResponseStreamingError,
)

from snapshot.errors import StoreError
from snapshot.stores.base import StoredObject
from snapshot.threads import TRANSFERS

_ATTEMPTS = 3  # A store that is down should fail a save soon.
_THROTTLED_ATTEMPTS = 10  # One that asks us to slow down gets about 20 s.
_MAX_PAUSE_SECONDS = 5
_DELETE_BATCH = 1000
_PERMISSIONS = {
    "GetObject": "s3:GetObject",
    "PutObject": "s3:PutObject",
    "DeleteObjects": "s3:DeleteObject",
    "ListObjectsV2": "s3:ListBucket",
}


class S3Store:
    def __init__(self, url: str, *, instance_role: bool) -> None:
        self.url = url
        self._bucket, _, prefix = url.removeprefix("s3://").partition("/")
        self._prefix = prefix.strip("/") + "/" if prefix.strip("/") else ""
        if not self._bucket:
            raise StoreError(f"the store {url!r} names no bucket; write s3://BUCKET/PREFIX")
        with self._explained("open"):
            session = botocore.session.Session()
            if not instance_role:
                _forbid_metadata_services(session)
            if region := os.environ.get("AWS_REGION"):  # boto3 reads only AWS_DEFAULT_REGION.
                session.set_config_variable("region", region)
            attempts = _chosen_attempts(session)
            config = Config(
                connect_timeout=2,
                read_timeout=10,
                retries={"mode": "standard", "total_max_attempts": attempts or _ATTEMPTS},
                max_pool_connections=TRANSFERS,
                request_checksum_calculation="when_required",
                response_checksum_validation="when_required",
            )
            try:
                self._client = boto3.Session(botocore_session=session).client("s3", config=config)
            except ValueError as error:
                raise StoreError(f"cannot open the store {url}: {error}") from error
            if session.get_credentials() is None:
                raise NoCredentialsError
        self._throttled_attempts = attempts or _THROTTLED_ATTEMPTS
        self._client.meta.events.register("needs-retry.s3", self._pause_if_throttled)
        self._client.meta.events.register("before-sign.s3.DeleteObjects", _use_content_md5)

    def put(self, key: str, data: bytes) -> None:
        with self._explained("write to"):
            self._client.put_object(Bucket=self._bucket, Key=self._prefix + key, Body=data)

    def get(self, key: str, offset: int = 0, length: int | None = None) -> bytes | None:
        with self._explained("read"):
            for _ in range(_ATTEMPTS - 1):
                with suppress(IncompleteReadError, ResponseStreamingError):  # boto3 does not retry these.
                    return self._get(self._prefix + key, offset, length)
            return self._get(self._prefix + key, offset, length)

    def _get(self, key: str, offset: int, length: int | None) -> bytes | None:
        span = f"bytes={offset}-{'' if length is None else offset + length - 1}"
        part: dict[str, Any] = {"Range": span} if offset or length is not None else {}
        try:
            return self._client.get_object(Bucket=self._bucket, Key=key, **part)["Body"].read()
        except ClientError as error:
            code = error.response["Error"]["Code"]
            if code in ("InvalidRange", "416"):
                return b""
            if code == "NoSuchKey" or (code == "AccessDenied" and not self._is_listed(key)):
                return None
            raise

    def _is_listed(self, key: str) -> bool:
        """Whether a listing shows the key. S3 answers 403 for a missing one, under some policies."""
        with self._explained("list"):
            page = self._client.list_objects_v2(Bucket=self._bucket, Prefix=key, MaxKeys=1)
        return any(found["Key"] == key for found in page.get("Contents", ()))

    def _pause_if_throttled(self, response: Any, attempts: int, **_: object) -> Any:
        """For botocore: the seconds to wait before another attempt, or None for no opinion."""
        if not response or attempts >= self._throttled_attempts:
            return None
        http, parsed = response
        if http.status_code != 429 and parsed.get("Error", {}).get("Code") != "SlowDown":
            return None
        return random.uniform(0.5, 1) * min(0.1 * 2**attempts, _MAX_PAUSE_SECONDS)

    def delete(self, keys: Sequence[str]) -> None:
        with self._explained("delete from"):
            for start in range(0, len(keys), _DELETE_BATCH):
                batch = keys[start : start + _DELETE_BATCH]
                reply = self._client.delete_objects(
                    Bucket=self._bucket,
                    Delete={"Objects": [{"Key": self._prefix + key} for key in batch], "Quiet": True},
                )
                if failures := reply.get("Errors"):
                    raise StoreError(f"cannot delete from the store {self.url}: {failures[0].get('Message')}")

    def list(self, folder: str) -> Iterator[StoredObject]:
        with self._explained("list"):
            pages = self._client.get_paginator("list_objects_v2")
            for page in pages.paginate(Bucket=self._bucket, Prefix=f"{self._prefix}{folder}/"):
                for found in page.get("Contents", ()):
                    key = found["Key"].removeprefix(self._prefix)
                    yield StoredObject(key, found["Size"], found["LastModified"].timestamp())

    def sweep(self) -> None:
        """Nothing to do: every object goes up in one PUT."""

    @contextmanager
    def _explained(self, action: str) -> Iterator[None]:
        failure = f"cannot {action} the store {self.url}"
        try:
            yield
        except NoCredentialsError as error:
            raise StoreError(
                f"{failure}: no credentials; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, "
                "or allow the instance role"
            ) from error
        except ClientError as error:
            code, message = (error.response["Error"].get(field) for field in ("Code", "Message"))
            if code == "NoSuchBucket":
                message = f"the bucket {self._bucket!r} does not exist"
            elif code == "AccessDenied" and error.operation_name in _PERMISSIONS:
                message = f"{message}; the keys need {_PERMISSIONS[error.operation_name]}"
            raise StoreError(f"{failure}: {message} ({code})") from error
        except BotoCoreError as error:
            raise StoreError(f"{failure}: {error}") from error


def _chosen_attempts(session: botocore.session.Session) -> int | None:
    try:
        attempts: int | None = session.get_config_variable("max_attempts")
    except ValueError:
        attempts = 0
    if attempts is not None and attempts < 1:
        raise StoreError("AWS_MAX_ATTEMPTS, or max_attempts in the AWS profile, must be a number from 1 up")
    return attempts


def _use_content_md5(request: AWSRequest, **_: object) -> None:
    """Send Content-MD5, which all servers take. Some refuse or ignore boto3's CRC32."""
    for name in ("x-amz-checksum-crc32", "x-amz-sdk-checksum-algorithm", "Content-MD5"):
        del request.headers[name]
    assert isinstance(request.data, bytes)
    digest = hashlib.md5(request.data, usedforsecurity=False).digest()
    request.headers["Content-MD5"] = base64.b64encode(digest).decode()


def _forbid_metadata_services(session: botocore.session.Session) -> None:
    session.set_config_variable("defaults_mode", "legacy")  # "auto" would ask for the region
    profile = session.get_scoped_config()
    profiles = session.full_config["profiles"]
    for _ in profiles:
        profile = profiles.get(profile.get("source_profile"), profile)
    if profile.get("credential_source", "").lower() in ("ec2instancemetadata", "ecscontainer"):
        raise StoreError("the AWS profile takes its keys from a metadata service; allow the instance role")
    resolver = session.get_component("credential_provider")
    resolver.remove("iam-role")
    resolver.remove("container-role")
