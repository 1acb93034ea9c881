"""A real S3 server on loopback: SeaweedFS, which enforces the keys below."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import uuid
from pathlib import Path

import pytest
from support import wait_until

ACCESS_KEY = "key-that-only-tests-use"
SECRET_KEY = "secret-that-only-tests-use"
VARIABLES = {"AWS_ACCESS_KEY_ID": ACCESS_KEY, "AWS_SECRET_ACCESS_KEY": SECRET_KEY}
# With these, no client looks for keys on a metadata server or in the files of whoever runs it.
ONLY_WHAT_IS_GIVEN = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "BOTO_CONFIG": os.devnull,
}

_TOOLS = Path(__file__).parents[2] / "build" / "tools" / "bin"
_PORTS = [
    f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")
]


class S3Server:
    """It keeps its ports and its data, so that it can be stopped and started again."""

    def __init__(self, program, folder):
        import botocore.config
        import botocore.session

        self._folder = folder
        ports = dict(zip(_PORTS, _free_ports(len(_PORTS)), strict=True))
        self.url = f"http://127.0.0.1:{ports['s3.port']}"
        keys = [{"accessKey": ACCESS_KEY, "secretKey": SECRET_KEY}]
        identity = {"name": "tests", "credentials": keys, "actions": ["Admin", "Read", "Write"]}
        (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        self._command = [
            *(program, "server", "-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"),
            *("-master.telemetry=false", "-master.volumeSizeLimitMB=256", "-volume.max=200"),
            *("-volume.preStopSeconds=0", "-volume.minFreeSpace=0", "-master.raftHashicorp"),
            *("-s3", "-s3.config=s3.json", "-s3.port.iceberg=0"),
            *("-s3.localSocket=s3.sock", "-filer.localSocket=filer.sock"),
            *(f"-{name}={port}" for name, port in ports.items()),
        ]
        # Not fsspec, so that it gives an independent account of what the bucket holds.
        self.client = botocore.session.get_session().create_client(
            "s3",
            region_name="us-east-1",
            endpoint_url=self.url,
            aws_access_key_id=ACCESS_KEY,
            aws_secret_access_key=SECRET_KEY,
            config=botocore.config.Config(retries={"total_max_attempts": 1}),
        )
        self.bucket = "tests"
        self.process = None

    def start(self):
        with (self._folder / "log").open("a") as log:
            self.process = subprocess.Popen(self._command, cwd=self._folder, stdout=log, stderr=log)
        wait_until(self._takes_files)

    def stop(self):
        self.process.kill()
        self.process.wait()

    def objects(self, prefix):
        """The keys under a prefix, without it."""
        found = self.client.list_objects_v2(Bucket=self.bucket, Prefix=f"{prefix}/")
        return {one["Key"].removeprefix(f"{prefix}/") for one in found.get("Contents", [])}

    def unfinished_uploads(self, prefix):
        found = self.client.list_multipart_uploads(Bucket=self.bucket, Prefix=prefix)
        return [one["Key"] for one in found.get("Uploads", [])]

    def _takes_files(self):
        from botocore.exceptions import BotoCoreError, ClientError

        assert self.process.poll() is None, (self._folder / "log").read_text()
        with contextlib.suppress(BotoCoreError, ClientError):
            if not self.client.list_buckets().get("Buckets"):
                self.client.create_bucket(Bucket=self.bucket)
            return self.client.put_object(Bucket=self.bucket, Key="ready", Body=b"?")
        return None


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    pytest.importorskip("s3fs", minversion="2025.1")
    if not (program := shutil.which("weed") or shutil.which("weed", path=_TOOLS)):
        pytest.skip("SeaweedFS's weed is neither on PATH nor in build/tools/bin.")
    server = S3Server(program, tmp_path_factory.mktemp("s3"))
    try:
        server.start()
        yield server
    finally:
        server.stop()


@pytest.fixture
def s3(s3_server, monkeypatch):
    """The running server, with a `prefix`, and a `setting` without keys, that are this test's."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in ONLY_WHAT_IS_GIVEN.items():
        monkeypatch.setenv(name, value)
    # A file system holds on to the keys that it found in another test's environment.
    pytest.importorskip("s3fs").S3FileSystem.clear_instance_cache()
    if s3_server.process.poll() is not None:
        s3_server.start()
    s3_server.prefix = f"runs/{uuid.uuid4().hex[:8]}"
    place = {"bucket": s3_server.bucket, "prefix": s3_server.prefix}
    s3_server.setting = {"type": "s3", "endpoint_url": s3_server.url, **place}
    return s3_server


def _free_ports(count):
    with contextlib.ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [one.getsockname()[1] for one in held]
