"""S3 servers on loopback. `make test` uses moto, and `make test-minio` runs the same tests against MinIO."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import botocore.config
import botocore.exceptions
import botocore.session

from torchrun import free_port

MINIO = Path(__file__).parents[2] / ".cache/minio/bin/minio"
KEY, SECRET = "tidemill-test", "not-a-real-secret"


class S3Server:
    """`stop` begins an outage and `start` ends it. Objects and unfinished uploads outlast it."""

    def __init__(self, folder):
        self.folder, self.port = folder, free_port()
        self.options = {"endpoint_url": f"http://127.0.0.1:{self.port}", "key": KEY, "secret": SECRET}
        self.running = False
        self._process = None

    @property
    def environment(self):
        """With these, no client looks anywhere else for keys or for a server."""
        return {
            "AWS_ACCESS_KEY_ID": self.options["key"],
            "AWS_SECRET_ACCESS_KEY": self.options["secret"],
            "AWS_ENDPOINT_URL": self.options["endpoint_url"],
            "AWS_ENDPOINT_URL_S3": self.options["endpoint_url"],
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "no_proxy": "127.0.0.1",
        }

    def _connect(self, service):
        return botocore.session.Session().create_client(
            service,
            endpoint_url=self.options["endpoint_url"],
            aws_access_key_id=self.options["key"],
            aws_secret_access_key=self.options["secret"],
            config=botocore.config.Config(retries={"total_max_attempts": 1}),
        )

    def _launch(self, command, environment, **pipes):
        environment = {"HOME": str(self.folder), **environment}
        with open(self.folder / "log", "ab") as log:
            streams = {"stdout": log, "stderr": log, **pipes}
            self._process = subprocess.Popen(command, cwd=self.folder, env=environment, text=True, **streams)

    def close(self):
        if self._process is not None:
            self._process.kill()
            self._process.communicate()
        self._process, self.running = None, False

    def keys(self, url):
        bucket, _, prefix = url.removeprefix("s3://").partition("/")
        listing = self.client.list_objects_v2(Bucket=bucket, Prefix=prefix).get("Contents", [])
        return [each["Key"].removeprefix(prefix).lstrip("/") for each in listing]

    def uploads(self, url):
        """The unfinished uploads of one object."""
        bucket, _, key = url.removeprefix("s3://").partition("/")
        return self.client.list_multipart_uploads(Bucket=bucket, Prefix=key).get("Uploads", [])


class Moto(S3Server):
    """Checks keys and signatures, but no checksums. Requests that are under way at `stop` still finish."""

    def start(self):
        if self._process is None:
            command = [sys.executable, Path(__file__).with_name("moto_process.py"), str(self.port)]
            # moto checks signatures after this many requests, which are those of _make_user.
            settings = {"INITIAL_NO_AUTH_ACTION_COUNT": "3", "AWS_EC2_METADATA_DISABLED": "true"}
            self._launch(command, settings, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            self._tell("start")
            self._make_user()
        else:
            self._tell("start")

    def stop(self):
        self._tell("stop")

    def _tell(self, verb):
        print(verb, file=self._process.stdin, flush=True)
        assert self._process.stdout.readline() == f"{verb}\n", (self.folder / "log").read_text()
        self.running = verb == "start"

    def _make_user(self):
        iam = self._connect("iam")
        policy = {
            "Version": "2012-10-17",
            "Statement": [{"Effect": "Allow", "Action": "s3:*", "Resource": "*"}],
        }
        iam.create_user(UserName="tests")
        iam.put_user_policy(UserName="tests", PolicyName="s3", PolicyDocument=json.dumps(policy))
        made = iam.create_access_key(UserName="tests")["AccessKey"]
        self.options.update(key=made["AccessKeyId"], secret=made["SecretAccessKey"])
        self.client = self._connect("s3")


class Minio(S3Server):
    """A real server, which `stop` kills."""

    def start(self):
        assert MINIO.exists(), "MinIO is missing: run scripts/minio.sh, or use `make test-minio`"
        addresses = ["--address", f"127.0.0.1:{self.port}", "--console-address", f"127.0.0.1:{free_port()}"]
        settings = {
            "MINIO_ROOT_USER": KEY,
            "MINIO_ROOT_PASSWORD": SECRET,
            "MINIO_BROWSER": "off",
            "MINIO_UPDATE": "off",
            "MINIO_CALLHOME_ENABLE": "off",
        }
        self._launch([MINIO, "server", "--quiet", *addresses, "data"], settings)
        self.client = self._connect("s3")
        deadline = time.monotonic() + 60
        while not self.running:
            try:
                self.client.list_buckets()
                self.running = True
            except (botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError):
                alive = self._process.poll() is None
                assert alive and time.monotonic() < deadline, (self.folder / "log").read_text()
                time.sleep(0.05)

    def stop(self):
        self.close()
