import dataclasses
import hashlib
import http.server
import threading

import pytest

from hopejax.data import open_dataset
from hopejax.data.formats import download
from hopejax.data.formats.cifar import CIFAR_SPECS
from hopejax.data.formats.locate import locate_dataset
from tests.helpers.datasets import write_files
from tests.helpers.formats import CIFAR_ARCHIVE


class ArchiveHandler(http.server.BaseHTTPRequestHandler):
    """Sends `server.response`. With status 206, each connection drops after 10,000 bytes."""

    def do_GET(self):
        self.server.request_count += 1
        status, content_type, body = self.server.response
        start = int(self.headers["Range"].removeprefix("bytes=").rstrip("-"))
        if status == 206:
            body = body[start : start + 10_000]
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(CIFAR_ARCHIVE)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *args):
        pass


@pytest.fixture
def cifar_server(monkeypatch):
    """A loopback server that replaces every CIFAR URL, so that no test uses the network."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(download, "_RETRY_DELAYS_SECONDS", (0, 0))
    with http.server.HTTPServer(("127.0.0.1", 0), ArchiveHandler) as server:
        server.request_count = 0
        server.response = (404, "text/html", b"")
        for name, spec in list(CIFAR_SPECS.items()):
            local_spec = dataclasses.replace(
                spec,
                url=f"http://127.0.0.1:{server.server_port}/{spec.archive_name}",
                size=len(CIFAR_ARCHIVE),
                sha256=hashlib.sha256(CIFAR_ARCHIVE).hexdigest(),
            )
            monkeypatch.setitem(CIFAR_SPECS, name, local_spec)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.fixture
def dataset_factory(tmp_path_factory):
    """A function that writes files to a new directory, and opens it without worker processes."""

    def open_files(files, **options):
        directory = write_files(tmp_path_factory.mktemp("dataset"), files)
        return open_dataset(directory, workers=0, **options)

    return open_files


@pytest.fixture
def label_reader(tmp_path):
    """A function that writes files to `tmp_path`, and returns the labels of both splits.

    The labels of a split are its class names by image path, or None if the split is missing.
    """

    def read_labels(files, labels=""):
        dataset = locate_dataset(write_files(tmp_path, files), "", labels)
        return [
            source
            and {
                source.describe_record(index).removeprefix(f"{tmp_path}/"): dataset.class_names[
                    label
                ]
                for index, label in enumerate(source.labels)
            }
            for source in (dataset.train, dataset.test)
        ]

    return read_labels
