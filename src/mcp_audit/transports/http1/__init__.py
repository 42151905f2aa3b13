"""The fast relay: an HTTP/1.1 proxy on asyncio protocols. It does not import mitmproxy."""
