"""Resolves the `otlp` setting to the URLs that spans are posted to."""

import re
from collections.abc import Mapping
from urllib.parse import urlsplit

from mcp_audit.errors import UserError

FROM_ENVIRONMENT = "env"
_TRACES_PATH = "/v1/traces"
_BASE_VARIABLE = "OTEL_EXPORTER_OTLP_ENDPOINT"
_TRACES_VARIABLE = "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"
_PROTOCOL_VARIABLES = ("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL")


def is_http_url(text: str) -> bool:
    try:
        return bool(re.match(r"https?://[^/?#\s]", text) and (parts := urlsplit(text)).hostname and parts.port != 0)
    except ValueError:
        return False


def resolve_trace_urls(setting: str, environment: Mapping[str, str]) -> list[str]:
    """Return the URLs to try, in order. Raise UserError if `setting` is "env" and `environment` has no usable one.

    A URL with an unknown path is either a base URL or a vendor's complete URL for traces, so it gives both.
    """
    if setting == FROM_ENVIRONMENT:
        return [_read_trace_url(environment)]
    parts = urlsplit(setting)
    path = parts.path.rstrip("/")
    if path.endswith(_TRACES_PATH):
        return [parts._replace(path=path).geturl()]
    return [_append_traces_path(setting), setting] if path else [_append_traces_path(setting)]


def _read_trace_url(environment: Mapping[str, str]) -> str:
    """No error quotes a value, because a URL may hold a credential."""
    variable = _TRACES_VARIABLE if environment.get(_TRACES_VARIABLE) else _BASE_VARIABLE
    if not (url := environment.get(variable, "").strip()):
        raise UserError(f"otlp: neither {_BASE_VARIABLE} nor {_TRACES_VARIABLE} is set; set one, or give a URL")
    protocol_variable = next((name for name in _PROTOCOL_VARIABLES if environment.get(name)), None)
    if protocol_variable and environment[protocol_variable].strip().lower() == "grpc":
        raise UserError(f"otlp: {protocol_variable} is grpc, which is not supported; give the URL of an OTLP/HTTP port")
    if not is_http_url(url):
        raise UserError(f"otlp: {variable} must be an http or https URL, such as http://127.0.0.1:4318")
    return url if variable == _TRACES_VARIABLE else _append_traces_path(url)


def _append_traces_path(url: str) -> str:
    parts = urlsplit(url)
    return parts._replace(path=parts.path.rstrip("/").removesuffix(_TRACES_PATH) + _TRACES_PATH).geturl()
