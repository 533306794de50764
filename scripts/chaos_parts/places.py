"""Where the run that is killed lives: in a folder, or in a bucket, with a disk that each kill wipes."""

import io
import logging
import os
import shutil
import tempfile
import threading
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from _typeshed.wsgi import StartResponse, WSGIEnvironment


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.output_dir = str(path)

    def live(self) -> Path:
        """Where the run writes its records now."""
        return self.path

    def holder(self) -> str:
        """Changes when a new start has taken the run."""
        return (self.path / ".lock").read_text() if (self.path / ".lock").exists() else ""

    def is_saving(self) -> bool:
        return any(self.live().glob("checkpoints/.step_*.partial"))

    def settle(self) -> None:
        """With no process left, make `path` show what has lasted."""


class MotoBucket(Folder):
    """moto's S3, on loopback. `path` is a download, which the run knows nothing of."""

    def __init__(self, path: Path) -> None:
        import boto3
        from moto.server import create_backend_app
        from werkzeug.serving import make_server

        super().__init__(path)
        self.output_dir, self.disk = "s3://chaos/run", path.with_name("disk").absolute()
        moto, one_at_a_time = create_backend_app("s3"), threading.Lock()

        def answer(request: "WSGIEnvironment", start_response: "StartResponse") -> Iterable[bytes]:
            body = request["wsgi.input"].read(length := int(request.get("CONTENT_LENGTH") or 0))
            if len(body) < length:  # S3 drops an upload whose sender has died.
                start_response("400 Bad Request", [])
                return []
            with one_at_a_time:  # moto's conditional writes are not atomic.
                return list(moto(request | {"wsgi.input": io.BytesIO(body)}, start_response))

        logging.getLogger("werkzeug").setLevel(logging.CRITICAL)
        server = make_server("127.0.0.1", 0, answer, threaded=True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            del os.environ[name]
        endpoint = f"http://127.0.0.1:{server.server_port}"
        os.environ.update(AWS_ENDPOINT_URL=endpoint, AWS_METADATA_ENDPOINT=endpoint, AWS_EC2_METADATA_DISABLED="true")
        os.environ.update(AWS_ACCESS_KEY_ID="dummy", AWS_SECRET_ACCESS_KEY="dummy", AWS_REGION="us-east-1")
        self.client = boto3.client("s3", endpoint_url=endpoint, region_name="us-east-1")
        self.client.create_bucket(Bucket="chaos")
        tempfile.gettempdir()  # This process keeps its own, in which the fork server has its socket.
        os.environ.update(TMPDIR=str(self.disk), SUREFOOT_CACHE=str(self.disk / "cache"))
        self.disk.mkdir()

    def live(self) -> Path:
        records = next(self.disk.glob("surefoot-run-*/s3/chaos/run/events.jsonl"), None)
        return records.parent if records else self.path

    def holder(self) -> str:
        return "".join(path.name for path in self.disk.glob("surefoot-run-*"))

    def settle(self) -> None:
        for folder in (self.disk, self.path):
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket="chaos")
        for key in [each["Key"] for page in pages for each in page.get("Contents", ())]:
            path = self.path / key.removeprefix("run/")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(self.client.get_object(Bucket="chaos", Key=key)["Body"].read())
