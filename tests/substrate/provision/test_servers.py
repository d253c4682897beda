import boto3
import psutil
import pytest
import redis
from botocore.exceptions import ClientError


@pytest.mark.parametrize("_attempt", range(2))
def test_each_test_gets_an_empty_redis(redis_url, _attempt):
    with redis.Redis.from_url(redis_url) as client:
        assert client.incr("count") == 1


def test_s3_is_reached_through_the_environment(s3):
    client = boto3.Session().client("s3")
    client.put_object(Bucket=s3.bucket, Key="a/b", Body=b"hello")
    assert client.get_object(Bucket=s3.bucket, Key="a/b")["Body"].read() == b"hello"
    assert s3.url() != s3.url()


def test_s3_refuses_a_wrong_key(s3):
    with pytest.raises(ClientError, match="SignatureDoesNotMatch"):
        boto3.Session(s3.access_key, "wrong").client("s3").list_objects_v2(Bucket=s3.bucket)


def test_s3_listens_only_on_loopback(s3):
    sockets = psutil.Process(s3.pid).net_connections()
    assert {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
