"""python oauth_client.py [--auto] [--steps STEP,...] URL: what oauth_client.mjs does, on the Python SDK."""

import argparse
import asyncio
from urllib.parse import parse_qsl, urlsplit

import httpx2
from mcp import Client
from mcp.client.auth import OAuthClientProvider
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.auth import AuthorizationCodeResult, OAuthClientMetadata

REDIRECT_URI = "http://127.0.0.1/callback"  # never requested: the code is read from the Location header


class InMemoryStorage:
    tokens = client_info = None

    async def get_tokens(self):
        return self.tokens

    async def set_tokens(self, tokens):
        self.tokens = tokens

    async def get_client_info(self):
        return self.client_info

    async def set_client_info(self, client_info):
        self.client_info = client_info


def create_auth(url):
    results = []

    async def follow_redirects(location):
        async with httpx2.AsyncClient() as browser:
            for _ in range(5):
                response = await browser.get(location)
                assert response.is_redirect, f"the authorization request got HTTP {response.status_code}"
                if (location := response.headers["location"]).startswith(REDIRECT_URI):
                    break
        results.append(AuthorizationCodeResult(**dict(parse_qsl(urlsplit(location).query))))

    async def get_result():
        return results.pop()

    metadata = OAuthClientMetadata(
        client_name="python-client", redirect_uris=[REDIRECT_URI], token_endpoint_auth_method="client_secret_post"
    )
    return OAuthClientProvider(url, metadata, InMemoryStorage(), follow_redirects, get_result)


async def ignore_progress(*progress):
    pass


async def run_client(url, mode, steps):
    async def call_tool(name, arguments, expected, **options):
        result = await client.call_tool(name, arguments, **options)
        assert expected in str(result.content), result

    def call_echo():
        return call_tool("echo", {"message": "hello"}, "hello")

    def call_long_operation():
        arguments = {"duration": 0.3, "steps": 3}
        return call_tool("trigger-long-running-operation", arguments, "completed", progress_callback=ignore_progress)

    async def refresh_token():
        await call_tool("expire-token", {}, "expired")
        await call_echo()

    handlers = {
        "call": call_echo,
        "stream": call_long_operation,
        "parallel": lambda: asyncio.gather(*(call_long_operation() for _ in range(3))),
        "refresh": refresh_token,
        "step-up": lambda: call_tool("write", {}, "written"),
    }
    async with (
        httpx2.AsyncClient(auth=create_auth(url), timeout=httpx2.Timeout(30, read=300)) as http_client,
        Client(streamable_http_client(url, http_client=http_client), mode=mode) as client,
    ):
        for step in steps:
            await handlers[step]()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--auto", action="store_true")
    parser.add_argument("--steps", default="call,refresh,step-up")
    parser.add_argument("url")
    parsed = parser.parse_args()
    asyncio.run(run_client(parsed.url, "auto" if parsed.auto else "legacy", parsed.steps.split(",")))
    print("done")
