"""Tests of downloading, against a mock of the Hub on the loopback interface."""

import json
import sys

import huggingface_hub
import pytest

from hopejax.conversion.sources import load_source_model
from hopejax.errors import HopejaxError
from hopejax.support.hub import DownloadError
from tests.helpers.hub import COMMIT, serve_hub
from tests.helpers.paths import FIXTURES_DIRECTORY
from tests.helpers.torch_checkpoints import CLASS_NAMES


@pytest.fixture
def hub(tmp_path, resnet_checkpoint, monkeypatch):
    """Serves timm/tiny. Tests change the attributes of the result to make requests fail."""
    files = {
        f"/timm/tiny/resolve/main/{path.name}": path.read_bytes()
        for path in resnet_checkpoint.iterdir()
    }
    files["/timm/vit/resolve/main/config.json"] = json.dumps({"architecture": "vit_tiny"}).encode()
    with serve_hub(files, tmp_path / "hub", monkeypatch) as hub:
        yield hub


def test_load_source_model_from_hub_downloads_weights_at_commit_of_config(hub):
    source_model = load_source_model("timm/tiny")
    assert list(source_model.class_names) == CLASS_NAMES
    assert source_model.pretrained[:3] == ("timm/tiny", COMMIT, "")
    assert set(hub.requests) == {
        "/timm/tiny/resolve/main/config.json",
        f"/timm/tiny/resolve/{COMMIT}/model.safetensors",
        f"/timm/tiny/resolve/{COMMIT}/README.md",
    }


def test_load_source_model_with_revision_requests_that_revision(hub):
    assert load_source_model(f"timm/tiny@{COMMIT}").pretrained.name == "timm/tiny"
    assert all(COMMIT in path for path in hub.requests)


def test_load_source_model_offline_uses_the_cache_with_both_licenses(hub, monkeypatch):
    hub.files["/timm/tiny/resolve/main/README.md"] = b"---\nlicense: cc-by-nc-4.0\n---\n# Tiny\n"
    config = json.loads(hub.files["/timm/tiny/resolve/main/config.json"])
    config["pretrained_cfg"]["license"] = "mit"
    hub.files["/timm/tiny/resolve/main/config.json"] = json.dumps(config).encode()
    online_model = load_source_model("timm/tiny")
    assert online_model.pretrained.license == "cc-by-nc-4.0, mit"
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert load_source_model("timm/tiny").pretrained == online_model.pretrained
    with pytest.raises(DownloadError, match=r"HF_HUB_OFFLINE is set.*pass that directory"):
        load_source_model("timm/other")


def test_load_source_model_with_other_architecture_raises_before_downloading_weights(hub):
    with pytest.raises(HopejaxError, match=r"timm/vit: architecture must be .* got 'vit_tiny'"):
        load_source_model("timm/vit")
    assert set(hub.requests) == {"/timm/vit/resolve/main/config.json"}


@pytest.mark.parametrize(
    ("status", "error_code", "message"),
    [
        (404, None, r"\(HTTP 404\). Check the name"),
        (401, "RepoNotFound", r"\(HTTP 401\). Check the name"),
        (403, "GatedRepo", "is gated"),
        (404, "RevisionNotFound", "no such revision"),
        (404, "EntryNotFound", "config.json of timm/tiny .* no such file"),
        (429, None, "HTTP 429 Too Many Requests. Retry later"),
        (503, None, "HTTP 503 Service Unavailable. Retry later"),
    ],
)
def test_load_source_model_with_http_error_names_the_cause(hub, status, error_code, message):
    hub.status = status
    hub.headers = {"X-Error-Code": error_code} if error_code else {}
    with pytest.raises(DownloadError, match=message):
        load_source_model("timm/tiny")


def test_load_source_model_with_dropped_download_raises_and_then_succeeds(hub):
    hub.drops_connection = True
    with pytest.raises(DownloadError, match=r"RemoteProtocolError.*Check the connection"):
        load_source_model("timm/tiny")
    hub.drops_connection = False
    assert list(load_source_model("timm/tiny").class_names) == CLASS_NAMES


@pytest.mark.parametrize(
    ("protocol", "message"), [("http", "ProxyError: 407"), ("socks5", "SOCKS proxy")]
)
def test_load_source_model_with_unusable_proxy_names_the_cause(hub, monkeypatch, protocol, message):
    hub.scheme = "https"
    monkeypatch.setitem(sys.modules, "socksio", None)  # An optional dependency of the HTTP client.
    monkeypatch.setenv("ALL_PROXY", f"{protocol}://{hub.address}")
    with pytest.raises(DownloadError, match=f"{message}.*proxy settings"):
        load_source_model("timm/tiny")


def test_load_source_model_with_export_on_hub_records_its_name_and_license(hub):
    for path in (FIXTURES_DIRECTORY / "exports/format_3").iterdir():
        hub.files[f"/owner/export/resolve/main/{path.name}"] = path.read_bytes()
    hub.files["/owner/export/resolve/main/README.md"] = b"---\nlicense: mit\n---\n"
    assert load_source_model("owner/export").pretrained[:3] == ("owner/export", COMMIT, "mit")
