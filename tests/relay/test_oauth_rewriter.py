"""The rewriting of challenges, metadata and redirect URIs for --oauth, without any network."""

import gzip
import json
from unittest.mock import Mock

import pytest

from mcp_audit.observations.types import Request
from mcp_audit.relay.oauth.callbacks import rewrite_redirect_uri
from mcp_audit.relay.oauth.endpoints import Endpoint, EndpointTable
from mcp_audit.relay.oauth.gateway import OAuthGateway
from mcp_audit.relay.oauth.rewriter import OAuthRewriter
from mcp_audit.relay.oauth.writer import MAX_DOCUMENT_BYTES, OAuthResponseWriter
from mcp_audit.relay.url_rewriter import UrlRewriter

SERVER, PROXY = "https://mcp.example", "http://127.0.0.1:8080"
RESOURCE_METADATA = Endpoint("resource-metadata", f"{SERVER}/.well-known/oauth-protected-resource")
SERVER_METADATA = Endpoint("server-metadata", "https://login.example/.well-known/openid-configuration")


@pytest.fixture
def rewriter():
    return OAuthRewriter(SERVER, PROXY, EndpointTable(SERVER, Mock()))


@pytest.mark.parametrize(
    "url",
    ["http://login.example/t", "https://127.0.0.1/t", "https://localhost./t", "https://a:b@login.example/t", "/t", 7],
)
def test_url_that_violates_policy_is_neither_rewritten_nor_allowed(rewriter, url):
    assert rewriter.rewrite_metadata({"token_endpoint": url}, SERVER_METADATA) == {"token_endpoint": url}
    document = {"authorization_servers": [url]}
    assert rewriter.rewrite_metadata(document, RESOURCE_METADATA) == document
    assert rewriter.get_header_changes({"www-authenticate": f'Bearer resource_metadata="{url}"'}) == {}


def test_issuer_with_path_maps_each_well_known_url(rewriter):
    document = rewriter.rewrite_metadata({"authorization_servers": ["https://login.example/t1"]}, RESOURCE_METADATA)
    path = document["authorization_servers"][0].removeprefix(PROXY)
    for template in ("/.well-known/oauth-authorization-server{}", "{}/.well-known/openid-configuration"):
        assert rewriter.table.find_endpoint(template.format(path)).url == "https://login.example" + template.format(
            "/t1"
        )
    assert rewriter.rewrite_issuer("https://login.example/t1", SERVER_METADATA) == PROXY + path


def test_distinct_issuers_stay_distinct(rewriter):
    issuers = ["https://a.example", "https://a.example/", "http://a.example", "https://b.example", SERVER]
    assert len({rewriter.rewrite_issuer(issuer, SERVER_METADATA) for issuer in issuers}) == len(issuers)


def test_issuer_without_resource_metadata_becomes_proxy_origin(rewriter):
    endpoint = rewriter.table.find_endpoint("/.well-known/oauth-authorization-server")
    assert rewriter.rewrite_metadata({"issuer": SERVER}, endpoint) == {"issuer": PROXY}
    assert rewriter.table.find_endpoint("/token").url == f"{SERVER}/token"


@pytest.mark.parametrize("resource", [SERVER, f"{SERVER}/mcp/", "https://MCP.example:443/mcp"])
def test_resource_is_restored_with_its_original_spelling(rewriter, resource):
    rewritten = rewriter.rewrite_metadata({"resource": resource}, RESOURCE_METADATA)["resource"]
    assert rewritten.startswith(PROXY)
    assert rewriter.restore_resource(rewritten) == resource


def test_foreign_resource_and_other_fields_are_unchanged(rewriter):
    document = {"resource": "https://other.example/mcp", "jwks_uri": f"{SERVER}/keys"}
    assert rewriter.rewrite_metadata(document, RESOURCE_METADATA) == document
    assert rewriter.restore_resource(document["resource"]) == document["resource"]


@pytest.mark.parametrize(
    ("uri", "expected_prefix"),
    [
        ("http://localhost:5000/cb?a=1", "http://localhost:8080/cb?a=1"),
        ("app://oauth/cb", f"{PROXY}/.mcp-audit/oauth/callback/"),
        ("http://client.example/cb", "http://client.example/cb"),
    ],
)
def test_redirect_uri_moves_to_proxy_unless_invalid(uri, expected_prefix):
    assert rewrite_redirect_uri(uri, PROXY).startswith(expected_prefix)


@pytest.mark.parametrize(
    ("address", "host", "is_served"),
    [("::1", "localhost:8080", True), ("192.0.2.1", "localhost:8080", False), ("127.0.0.1", "other.example", False)],
)
def test_only_loopback_client_with_loopback_host_is_served(address, host, is_served):
    request = Request(0, 1, "GET", SERVER, {"host": host}, address=address)
    rewriter = OAuthGateway(Mock()).bind_rewriter(request, UrlRewriter(SERVER, f"http://{host}"))
    assert isinstance(rewriter, OAuthRewriter) == is_served


OVERSIZED_BODY = json.dumps({"a": "x" * MAX_DOCUMENT_BYTES}).encode()


@pytest.mark.parametrize(
    ("headers", "body", "expected"),
    [
        ({"content-encoding": "gzip"}, gzip.compress(b"{}"), b'{"new": 1}'),
        ({}, b"<html>", b"<html>"),
        ({}, OVERSIZED_BODY, OVERSIZED_BODY),
    ],
    ids=["gzip", "not-json", "oversized"],
)
def test_document_is_rewritten_only_if_it_is_bounded_json(headers, body, expected):
    client = Mock()
    writer = OAuthResponseWriter(client, dict, lambda document: document | {"new": 1})
    writer.write_head(200, headers | {"content-length": str(len(body))})
    writer.write(body)
    writer.end()
    assert b"".join(call.args[0] for call in client.write.call_args_list) == expected
    assert client.write_head.call_args.args[1].keys().isdisjoint(("content-length", "content-encoding"))
