"""A slow call through a real nginx: each misconfiguration is named by its cause, and a correct one has no finding."""

import asyncio
from contextlib import contextmanager
from pathlib import Path
from string import Template

from mcp import Client, MCPError

from support.ops_helpers import requires_programs
from support.processes import Proxy, find_free_port
from support.third_party import run_listener

pytestmark = requires_programs("nginx")

TOOL = "trigger-long-running-operation"
CONFIG_TEMPLATE = Template(Path(__file__).with_name("nginx.conf").read_text())
STREAMING = "proxy_http_version 1.1; proxy_buffering off;"
# nginx forwards each chunk of a chunked body immediately, so it buffers events only over HTTP/1.0.
BUFFERING = "proxy_http_version 1.0; proxy_buffering on; proxy_ignore_headers X-Accel-Buffering;"
SHORT_READ_TIMEOUT = f"{STREAMING} proxy_read_timeout 1s;"


@contextmanager
def run_proxy_and_nginx(directory, server_url, directives):
    """Yield an mcp-audit proxy in front of an nginx that forwards to `server_url` with `directives`."""
    port, config_path = find_free_port(), directory / "nginx.conf"
    origin = server_url.removesuffix("/mcp")
    config_path.write_text(CONFIG_TEMPLATE.substitute(port=port, origin=origin, directives=directives))
    with (
        run_listener(["nginx", "-e", "stderr", "-p", directory, "-c", config_path], port),
        Proxy(directory, f"http://127.0.0.1:{port}/mcp") as proxy,
    ):
        yield proxy


async def ignore_progress(*progress):
    pass


async def call_slow_tool(url, mode, step_count):
    """Return the text of the result, or the error. The tool sends progress after each of `step_count` steps."""
    async with Client(url, mode=mode) as client:
        try:
            result = await client.call_tool(
                TOOL, {"duration": 2.8, "steps": step_count}, progress_callback=ignore_progress
            )
        except MCPError as error:
            return error
    return result.content[0].text


def assert_only_cause(report, rule):
    assert [(finding["rule"], finding["party"]) for finding in report["findings"]] == [(rule, "server")]
    message = report["findings"][0]["message"]
    assert f'of "{TOOL}"' in message
    assert 'through "nginx' in message


def test_streaming_nginx_has_no_findings(get_server_url, tmp_path):
    async def call_concurrently(url):
        # In 2026-07-28 the server delays its headers until the first event, which resembles buffering with one step.
        calls = [call_slow_tool(url, mode, step_count) for mode in ("legacy", "auto") for step_count in (1, 4)]
        return await asyncio.gather(*calls)

    with run_proxy_and_nginx(tmp_path, get_server_url("server.py"), STREAMING) as proxy:
        assert all("completed" in text for text in asyncio.run(call_concurrently(proxy.url)))
        report = proxy.finish()
    assert (report["findings"], report["calls"]) == ([], [])


def test_buffering_nginx_is_stream_buffered(get_server_url, tmp_path):
    with run_proxy_and_nginx(tmp_path, get_server_url("server.mjs 1.32"), BUFFERING) as proxy:
        assert "completed" in asyncio.run(call_slow_tool(proxy.url, "legacy", step_count=4))
        assert_only_cause(proxy.finish(), "stream-buffered")


def test_read_timeout_after_headers_is_idle_stream_cut(get_server_url, tmp_path):
    with run_proxy_and_nginx(tmp_path, get_server_url("server.mjs 1.32"), SHORT_READ_TIMEOUT) as proxy:
        asyncio.run(call_slow_tool(proxy.url, "legacy", step_count=1))
        assert_only_cause(proxy.finish(), "idle-stream-cut")


def test_read_timeout_before_headers_is_gateway_timeout(get_server_url, tmp_path):
    with run_proxy_and_nginx(tmp_path, get_server_url("server.py"), SHORT_READ_TIMEOUT) as proxy:
        assert isinstance(asyncio.run(call_slow_tool(proxy.url, "auto", step_count=1)), MCPError)
        report = proxy.finish()
    assert_only_cause(report, "gateway-timeout")
    [call] = report["calls"]
    assert call["tool"] == TOOL
    assert "504 Gateway Time-out" in call["detail"]
