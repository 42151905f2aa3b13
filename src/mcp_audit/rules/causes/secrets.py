"""Secrets that a server requests or exposes through elicitation, headers and log messages."""

import re
from functools import cache
from urllib.parse import parse_qsl, unquote, urlsplit

from mcp_audit.privacy.credentials import extract_header_secrets, is_secret_header
from mcp_audit.privacy.field_classifier import is_generated_key, is_placeholder
from mcp_audit.privacy.secret_patterns import TOKEN_FORMATS
from mcp_audit.protocol.revisions import V2025_06, V2025_11, V2026_07, get_revisions_between
from mcp_audit.rules import MUST, OK, SERVER, SHOULD, Message, Verdict, Violation, on, rule, show
from mcp_audit.rules.causes.tool_definitions import iter_subschemas
from mcp_audit.rules.combinators import add_hook, get_worst_verdict
from mcp_audit.rules.features.catalog import Page, get_page, to_canonical_json
from mcp_audit.rules.features.elicitation import iter_elicitations
from mcp_audit.rules.features.inputs import ELICITATION, also_in_results
from mcp_audit.rules.features.tools import parse_bearer_token
from mcp_audit.wire.headers import SESSION_ID_HEADER
from mcp_audit.wire.jsonrpc import ERROR, NOTIFICATION, REQUEST, RESULT, JsonObject, get_object_at

_ELICITATION_HOOK = on.message(sender=SERVER, kind=REQUEST, method=ELICITATION)
_MAX_LABEL_CHARS = 100
_MAX_URL_CHARS = 8000
_MAX_LOG_BYTES = 64 << 10
_MIN_LOGGED_SECRET_CHARS = 16
_WORD_BOUNDARY_PATTERN = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|[\W_]+")
# Narrower than the names that are masked: a needless mask is harmless, a needless finding is not.
_CREDENTIAL_NAME_PATTERN = re.compile(
    r"(?:^| )(?:pass ?(?:word|wd|phrase)|(?:api|secret|private|secret access) ?key|(?:client|api|app) ?secret"
    r"|(?:access|api|auth|bearer|refresh|oauth|bot|git ?hub|git ?lab|slack) ?token"
    r"|(?:credit|debit) ?card(?: number)?|^card ?number|cv[vc]2?)$"
)
_NON_CREDENTIAL_PATTERN = re.compile(
    r"\b(?:name|id|label|path|file|which|has|is|use|env|variable|digits|hint|of|for)\b"
)
_EMAIL_PATTERN = re.compile(r"[\w+-]@(?:[A-Za-z][\w-]{0,62}\.){1,5}[A-Za-z]{2,24}\b")
_PRIVATE_KEY_PATTERN = re.compile(r"PRIVATE KEY(?: BLOCK)?-----(?:\\+[rn]| ){0,20}+(?:[A-Za-z0-9+/]{16}|masked-)")
_LABELLED_SECRET_PATTERN = re.compile(
    r"""(api[-_ ]?key|(?:secret|private)[-_ ]?key|client[-_]?secret|password|cookie)[\\"']{0,4} ?[:=][\\"' ]{0,5}"""
    r"(?:[\w.-]{1,40}=(?=\w))?([\w+/.-]{16,400}+)",
    re.IGNORECASE,
)


def _is_credential_name(name: object) -> bool:
    if type(name) is not str or len(name) > _MAX_LABEL_CHARS:
        return False
    words = _WORD_BOUNDARY_PATTERN.sub(" ", name).lower().strip()
    return bool(_CREDENTIAL_NAME_PATTERN.search(words)) and not _NON_CREDENTIAL_PATTERN.search(words)


def _is_credential_field(name: str, schema: JsonObject) -> bool:
    """Return whether the property `name` takes free input and is named or titled as a credential."""
    if schema.get("type") in ("boolean", "array") or not schema.keys().isdisjoint(("enum", "oneOf", "const")):
        return False
    labels = [name, schema.get("title")]
    if name.lower() in ("token", "key", "secret"):  # ambiguous without a description
        labels.append(schema.get("description"))
    return any(map(_is_credential_name, labels))


def _check_form(params: JsonObject) -> Verdict:
    if params.get("mode") == "url":
        return None
    for name, schema in get_object_at(params, "requestedSchema", "properties").items():
        if _is_credential_field(name, get_object_at(schema)):
            return Violation(f"A form asks for a credential in its field {show(name)}.")
    return OK


@also_in_results
@rule(
    "form-asks-for-secret",
    MUST,
    SERVER,
    _ELICITATION_HOOK,
    revisions=get_revisions_between(V2025_06),
    spec="2026-07-28/client/elicitation#form-mode-security",
)
def check_form_asks_for_secret(message: Message) -> Verdict:
    """A form does not ask for a password, API key, access token or card number.

    Why: The value passes through the client, which may log it or give it to the model.

    Fix: Collect it on a page of your own, through URL mode elicitation (2025-11-25 and later).

    Legal: Names and e-mail addresses, choices and flags, and fields about a secret, such as `api_key_name`.
    """
    return get_worst_verdict(map(_check_form, iter_elicitations(message)))


def _check_url(params: JsonObject, message: Message) -> Verdict:
    url = params.get("url")
    if params.get("mode") != "url" or type(url) is not str or len(url) > _MAX_URL_CHARS:
        return None
    try:
        parts = urlsplit(url)
    except ValueError:
        return None
    token = parse_bearer_token(message.exchange.request.headers.get("authorization", ""))
    if token and token in unquote(url):
        return Violation("An elicitation URL contains the client's bearer token.", group="token")
    if parts.password:
        return Violation("An elicitation URL contains a password before its host.", group="credential")
    parameters = parse_qsl(parts.query) + parse_qsl(parts.fragment)
    for name, value in parameters:
        if _is_credential_name(name) and len(value) >= 6 and not is_placeholder(value):
            return Violation(f"An elicitation URL has a credential in its parameter {show(name)}.", group="credential")
    for name, value in parameters:
        if _EMAIL_PATTERN.search(value) and "://" not in value:
            return Violation(f"An elicitation URL has an e-mail address in its parameter {show(name)}.", group="email")
    return OK


@add_hook(on.message(sender=SERVER, kind=ERROR))
@also_in_results
@rule(
    "elicitation-url-leaks-secret",
    MUST,
    SERVER,
    _ELICITATION_HOOK,
    revisions=get_revisions_between(V2025_11),
    spec="2026-07-28/client/elicitation#safe-url-handling",
)
def check_elicitation_url_leaks_secret(message: Message) -> Verdict:
    """An elicitation URL contains no credential and no e-mail address.

    Why: The client, the browser's history and access logs all keep the URL, and whoever reads it may act as the user.

    Fix: Put only an opaque ID in the URL, and authenticate the user on the page.

    Legal: Opaque parameters such as `state`, `token` and `client_id`.
    """
    return get_worst_verdict(_check_url(params, message) for params in iter_elicitations(message))


def _check_mirrored_parameters(page: Page) -> Verdict:
    verdict: Verdict = None
    for tool in page.tools_with_name:
        for path, schema in iter_subschemas(tool.get("inputSchema")):
            if "x-mcp-header" not in schema:
                continue
            if _is_credential_field(path.rpartition(".")[2], schema) or _is_credential_name(schema["x-mcp-header"]):
                return Violation(f"The tool {show(tool['name'])} has x-mcp-header on the credential {show(path)}.")
            verdict = OK
    return verdict


@rule(
    "sensitive-param-in-header",
    SHOULD,
    SERVER,
    on.message(sender=SERVER, kind=RESULT, method="tools/list"),
    revisions=[V2026_07],
    spec="2026-07-28/server/tools#x-mcp-header",
)
def check_sensitive_param_in_header(message: Message) -> Verdict:
    """A parameter that holds a password, key or token has no `x-mcp-header`.

    Why: The client copies its value to an HTTP header, which intermediaries read and log.

    Fix: Remove `x-mcp-header` from the parameter, and route on a value that is not secret.

    Legal: Names such as `page_token` and `partition_key`.
    """
    return get_page(message).get_derived(_check_mirrored_parameters)


@cache
def _compile_api_key_pattern() -> re.Pattern[str]:
    """A JWT may be public, and an AWS key ID is not the secret half of its pair."""
    alternatives = (
        f"(?:{'|'.join(map(re.escape, token_format.prefixes.split()))}){token_format.body}"
        for token_format in TOKEN_FORMATS
        if token_format.name not in ("jwt", "aws")
    )
    return re.compile(rf"(?<![\w/+-])(?:{'|'.join(alternatives)})")


def _describe_logged_secret(text: str, message: Message) -> str:
    for name, value in message.exchange.request.headers.items():
        if name != SESSION_ID_HEADER and is_secret_header(name):
            for secret in extract_header_secrets(name, value):
                if len(secret) >= _MIN_LOGGED_SECRET_CHARS and secret in text:
                    return f"a secret from the request's {show(name)} header"
    if _PRIVATE_KEY_PATTERN.search(text):
        return "a private key"
    for label, value in _LABELLED_SECRET_PATTERN.findall(text):
        if value.startswith("masked-long-") or is_generated_key(value):
            return f"the value of {show(label)}"
    return "an API key" if any(map(is_generated_key, _compile_api_key_pattern().findall(text))) else ""


@rule(
    "log-leaks-other-secret",
    MUST,
    SERVER,
    on.message(sender=SERVER, kind=NOTIFICATION, method="notifications/message"),
    spec="2026-07-28/server/utilities/logging#security",
    unless=["log-leaks-credential"],
)
def check_log_leaks_other_secret(message: Message) -> Verdict:
    """A log message contains no cookie, API key or private key.

    Why: Clients show log messages, store them and pass them to the model, where a secret can be stolen.

    Fix: Redact headers and configuration before logging them, and replace the secret that leaked.

    Legal: Redacted values, placeholders, and the name of a secret without its value.
    """
    serialized_data = to_canonical_json(message.params.get("data"))
    if description := _describe_logged_secret(serialized_data[:_MAX_LOG_BYTES].decode(errors="replace"), message):
        return Violation(f"A log message contains {description}.")
    return OK if len(serialized_data) <= _MAX_LOG_BYTES else None
