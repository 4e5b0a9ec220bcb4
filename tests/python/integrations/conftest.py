import uuid

import pytest

from s3_server import S3Server


@pytest.fixture(scope="package")
def minio(tmp_path_factory):
    server = S3Server(tmp_path_factory.mktemp("minio"))
    with pytest.MonkeyPatch.context() as patch:
        for name in ("AWS_PROFILE", "AWS_SESSION_TOKEN"):
            patch.delenv(name, raising=False)
        for name, value in server.environment.items():
            patch.setenv(name, value)
        try:
            server.start()
            server.client.create_bucket(Bucket="bucket")
            yield server
        finally:
            server.kill()


@pytest.fixture
def s3(minio):
    if not minio.running:
        minio.start()
    return minio


@pytest.fixture
def url(s3):
    return f"s3://bucket/{uuid.uuid4().hex}"
