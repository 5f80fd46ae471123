"""A mock of the Hugging Face Hub on the loopback interface."""

import contextlib
import functools
import http.server
import os
import threading
import types

import huggingface_hub

COMMIT = "a" * 40


class HubHandler(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        hub = self.server.hub
        hub.requests.append(self.path)
        content = hub.files.get(self.path.replace(COMMIT, "main"), b"")
        self.send_response(hub.status or (200 if content else 404))
        headers = {"Content-Length": len(content), "ETag": len(content), "X-Repo-Commit": COMMIT}
        for name, value in (headers | hub.headers).items():
            self.send_header(name, str(value))
        self.end_headers()
        return content

    def do_GET(self):
        content = self.do_HEAD()
        if not self.server.hub.drops_connection:
            self.wfile.write(content)

    def do_CONNECT(self):
        self.send_error(407)

    def log_message(self, *args):
        pass


@contextlib.contextmanager
def serve_hub(files, cache_directory, monkeypatch):
    """Serves `files`, a dict from URL paths to bytes, and directs all downloads to the server.

    Tests change the attributes of the yielded namespace to make requests fail.
    """
    hub = types.SimpleNamespace(
        files=files, requests=[], status=None, headers={}, drops_connection=False, scheme="http"
    )
    download_fn = functools.partial(
        huggingface_hub.hf_hub_download, token=False, cache_dir=cache_directory
    )

    def download_from_mock(*args, **kwargs):
        return download_fn(*args, **kwargs, endpoint=f"{hub.scheme}://{hub.address}")

    for name in list(os.environ):
        if name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download_from_mock)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_ETAG_TIMEOUT", 10)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr("time.sleep", lambda seconds: None)  # Skips the delay between retries.
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.hub = hub
        hub.address = f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        huggingface_hub.close_session()  # A client reads the proxy variables when it is created.
        yield hub
        huggingface_hub.close_session()
        server.shutdown()
