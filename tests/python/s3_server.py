"""A real S3 server on loopback: MinIO, as scripts/s3-server.sh installs it."""

import os
import socket
import subprocess
import time
from pathlib import Path

import botocore.config
import botocore.exceptions
import botocore.session

MINIO = Path(__file__).parents[2] / ".cache/minio/bin/minio"
KEY, SECRET = "tidemill-test", "not-a-real-secret"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class S3Server:
    def __init__(self, folder):
        assert MINIO.exists(), "run scripts/s3-server.sh, or use `make test`"
        self.folder = folder
        self.address = f"127.0.0.1:{free_port()}"
        self.options = {"endpoint_url": f"http://{self.address}", "key": KEY, "secret": SECRET}
        # With these, no client looks anywhere else for keys or for a server.
        self.environment = {
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_ENDPOINT_URL": f"http://{self.address}",
            "AWS_ENDPOINT_URL_S3": f"http://{self.address}",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "no_proxy": "127.0.0.1",
        }
        self._process = None

    def start(self):
        self.client = botocore.session.Session().create_client(
            "s3",
            endpoint_url=f"http://{self.address}",
            aws_access_key_id=KEY,
            aws_secret_access_key=SECRET,
            config=botocore.config.Config(retries={"total_max_attempts": 1}),
        )
        console = f"127.0.0.1:{free_port()}"
        with open(self.folder / "log", "ab") as log:
            self._process = subprocess.Popen(
                [MINIO, "server", "--quiet", "--address", self.address, "--console-address", console, "data"],
                cwd=self.folder,
                stdout=log,
                stderr=log,
                env={
                    "HOME": str(self.folder),
                    "MINIO_ROOT_USER": KEY,
                    "MINIO_ROOT_PASSWORD": SECRET,
                    "MINIO_BROWSER": "off",
                    "MINIO_UPDATE": "off",
                    "MINIO_CALLHOME_ENABLE": "off",
                },
            )
        deadline = time.monotonic() + 60
        while True:
            try:
                self.client.list_buckets()
                return
            except (botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError):
                alive = self._process.poll() is None
                assert alive and time.monotonic() < deadline, (self.folder / "log").read_text()
                time.sleep(0.05)

    @property
    def running(self):
        return self._process is not None and self._process.poll() is None

    def kill(self):
        if self._process is not None:
            self._process.kill()
            self._process.wait()

    def keys(self, url):
        bucket, _, prefix = url.removeprefix("s3://").partition("/")
        listing = self.client.list_objects_v2(Bucket=bucket, Prefix=prefix).get("Contents", [])
        return [each["Key"].removeprefix(prefix).lstrip("/") for each in listing]

    def uploads(self, url):
        """The unfinished uploads of one object."""
        bucket, _, key = url.removeprefix("s3://").partition("/")
        return self.client.list_multipart_uploads(Bucket=bucket, Prefix=key).get("Uploads", [])
