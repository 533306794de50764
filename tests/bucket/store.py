"""moto's S3 on loopback, behind a filter that can refuse, cut or hold requests. boto3 looks at it from outside."""

import logging
import threading
import uuid
from pathlib import Path

import boto3
from moto.server import create_backend_app
from werkzeug.serving import make_server

SECRET = "dummy-secret-that-must-not-be-told"
KEY_ID = "dummy-id-that-must-not-be-told"


class Store:
    def __init__(self):
        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self.moto, self.one_at_a_time = create_backend_app("s3"), threading.Lock()
        self.fault = None
        """Given a request's method, key and query. It returns a status, such as 503 or "404 NoSuchKey", or None."""
        self.requests = []
        self.server = make_server("127.0.0.1", 0, self.answer, threaded=True)
        threading.Thread(target=self.server.serve_forever, daemon=True).start()
        endpoint = f"http://127.0.0.1:{self.server.server_port}"
        self.environment = dict(AWS_ENDPOINT_URL=endpoint, AWS_METADATA_ENDPOINT=endpoint, AWS_REGION="us-east-1")
        self.environment |= dict(AWS_ACCESS_KEY_ID=KEY_ID, AWS_SECRET_ACCESS_KEY=SECRET, NO_PROXY="127.0.0.1")
        self.environment["AWS_EC2_METADATA_DISABLED"] = "true"
        keys = dict(aws_access_key_id="observer", aws_secret_access_key="observer", region_name="us-east-1")
        self.client = boto3.client("s3", endpoint_url=endpoint, **keys)

    def answer(self, environ, start_response):
        request = environ["REQUEST_METHOD"], environ["PATH_INFO"].split("/", 2)[-1], environ["QUERY_STRING"]
        if "observer" not in environ.get("HTTP_AUTHORIZATION", ""):
            self.requests.append(request)
            if self.fault and (status := self.fault(*request)):
                environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0))
                status, code, *_ = f"{status} Refused".split()
                start_response(f"{status} Refused", [])
                return [f"<Error><Code>{code}</Code><AWSAccessKeyId>{KEY_ID}</AWSAccessKeyId></Error>".encode()]
        with self.one_at_a_time:  # moto's conditional writes are not atomic.
            return list(self.moto(environ, start_response))

    def new_bucket(self):
        self.fault, self.name = None, f"bucket-{uuid.uuid4().hex[:12]}"
        self.requests.clear()
        self.client.create_bucket(Bucket=self.name)
        self.url = f"s3://{self.name}"

    def names(self, prefix=""):
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=self.name, Prefix=prefix)
        return [each["Key"] for page in pages for each in page.get("Contents", ())]

    def get(self, key):
        return self.client.get_object(Bucket=self.name, Key=key)["Body"].read()

    def put(self, key, data):
        self.client.put_object(Bucket=self.name, Key=key, Body=data)

    def delete(self, key):
        self.client.delete_object(Bucket=self.name, Key=key)

    def download(self, prefix, folder):
        """As `aws s3 sync` would."""
        for key in self.names(f"{prefix}/"):
            path = Path(folder, key.removeprefix(f"{prefix}/"))
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(self.get(key))
        return Path(folder)

    def upload(self, folder, prefix):
        for parent in (Path(folder), Path(folder, "hf/latest")):
            for path in filter(Path.is_file, parent.rglob("*")):
                self.put(f"{prefix}/{path.relative_to(folder).as_posix()}", path.read_bytes())
