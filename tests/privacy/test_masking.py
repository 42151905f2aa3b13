import base64
import json
from urllib.parse import quote

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mcp_audit.privacy.masking import Masker, find_field_secrets
from mcp_audit.privacy.pseudonyms import MIN_LONG_SECRET_CHARS, is_masked
from mcp_audit.privacy.session_ids import get_session_id_flags

TOKEN = "tk9/Qx+7Zr2Lw8Vn=="


@pytest.fixture
def masker():
    masker = Masker(b"key")
    masker.learn_headers({"authorization": f"Bearer {TOKEN}"})
    return masker


@pytest.mark.parametrize(
    "encoded_token",
    [
        TOKEN,
        TOKEN.replace("/", "\\/"),
        TOKEN.replace("/", "\\\\/"),
        TOKEN.replace("+", "\\u002B").replace("=", "\\u003d"),
        quote(TOKEN),
        quote(TOKEN, safe="").replace("%2F", "%2f"),
        quote(quote(TOKEN, safe="")),
    ],
)
def test_echoed_secret_gets_same_pseudonym_in_every_encoding(masker, encoded_token):
    for number in range(50):
        masker.learn_headers({"x-api-key": f"another-{number}-key"})
    assert masker.mask_payload(f'"got\\n{encoded_token}_1"') == f'"got\\n{masker.get_pseudonym(TOKEN)}_1"'


@pytest.mark.parametrize(
    ("name", "value", "masked"),
    [
        ("authorization", "bearer abc", "bearer <abc>"),
        ("authorization", "abc", "<abc>"),
        ("authorization", "Bearer", "Bearer"),
        ("cookie", "a=1; b=x=y", "a=<1>; b=<x=y>"),
        ("cookie", "a=1, b=2", "a=<1>, b=<2>"),
        ("set-cookie", "a=1; Path=/; Max-Age=5\nb=; Max-Age=0", "a=<1>; Path=/; Max-Age=5\nb=; Max-Age=0"),
        ("mcp-session-id", "1", "<1>"),
        ("mcp-session-id", "", ""),
        ("x-functions-key", "k", "<k>"),
        ("location", "https://u:p@h/x?code=c%2F1&state=2", "https://<u:p>@h/x?code=<c/1>&state=2"),
        ("www-authenticate", 'Bearer error="invalid_token", scope="a"', None),
        ("access-control-allow-credentials", "true", None),
        ("access-control-expose-headers", "Mcp-Session-Id, Authorization", None),
        ("x-ratelimit-remaining-tokens", "5", None),
    ],
)
def test_only_secret_part_of_header_is_masked(masker, name, value, masked):
    segments = (masked or value).replace(">", "<").split("<")
    segments[1::2] = map(masker.get_pseudonym, segments[1::2])
    assert masker.mask_header(name, value) == "".join(segments)


@pytest.mark.parametrize(
    "value",
    [
        {"_meta": {"progressToken": "abcdefgh1"}, "maxTokens": 100, "nextPageToken": "p2"},
        {"properties": {"password": {"type": "string", "description": "Yours"}}, "required": ["password"]},
        {"dependentRequired": {"password": ["user"]}},
        {"inputRequests": {"api_key": {"method": "elicitation/create"}}},
        {"uriTemplate": "https://h/{id}?token={token}", "secret": True, "token": None, "password": ""},
        {"key": "colour", "code": -32600, "text": "the bearer of bad news, me@example.com"},
    ],
)
def test_non_secret_values_are_unchanged(masker, value):
    assert masker.mask_payload(json.dumps(value)) == json.dumps(value)


def test_plain_word_or_short_secret_is_not_masked_in_other_text(masker):
    masker.learn_headers({"authorization": "Bearer password", "mcp-session-id": "1", "cookie": "consent=accepted"})
    masker.mask_payload('{"token": "ethereum"}')
    text = '{"id": 1, "required": ["password"], "text": "1 ethereum accepted"}'
    assert masker.mask_payload(text, ["1", "password"]) == text


def test_masked_fields_keep_json_types(masker):
    value = {"password": 1234, "apiKeys": ["k1", "k2"], "credentials": {"user": "ann"}, "github_token": "t"}
    get_pseudonym = masker.get_pseudonym
    assert json.loads(masker.mask_payload(json.dumps(value))) == {
        "password": int(get_pseudonym("1234", is_number=True)),
        "apiKeys": [get_pseudonym("k1"), get_pseudonym("k2")],
        "credentials": {"user": get_pseudonym("ann")},
        "github_token": get_pseudonym("t"),
    }


def test_credential_gets_same_pseudonym_in_field_and_header(masker):
    masked = masker.mask_payload(json.dumps({"Authorization": f"Bearer {TOKEN}"}))
    assert json.loads(masked) == {"Authorization": masker.mask_header("authorization", f"Bearer {TOKEN}")}


def test_basic_auth_password_is_masked_in_other_text(masker):
    masker.learn_headers({"authorization": "Basic " + base64.b64encode(b"ann:open-sesame").decode()})
    assert "sesame" not in masker.mask_payload("wrong: open-sesame")


def test_pseudonyms_of_long_secrets_are_long_and_distinct(masker):
    first, second = (masker.get_pseudonym("x" * 100_000 + end) for end in "ab")
    assert first != second
    for secret in ("a" * 19, "a" * 20, "1" * 19, "1" * 20):
        assert (len(masker.get_pseudonym(secret)) >= MIN_LONG_SECRET_CHARS) == (len(secret) >= MIN_LONG_SECRET_CHARS)


def test_pseudonyms_are_equal_only_with_equal_keys():
    assert Masker(b"k").get_pseudonym("s") == Masker(b"k").get_pseudonym("s") != Masker().get_pseudonym("s")


def test_short_field_secret_is_masked_only_where_quoted(masker):
    exchange_secrets = find_field_secrets(b'{"password": "abc"}')
    assert (
        masker.mask_text('"abc" is too short, abcd', exchange_secrets)
        == f'"{masker.get_pseudonym("abc")}" is too short, abcd'
    )


@pytest.mark.parametrize("pattern", [r"sk-\S+", r'"ssn": "([^"]+)"', r'"ssn": "[^"]+"', r"sk-\w+|[0-9a-f]{4}"])
def test_custom_pattern_keeps_json_valid(pattern):
    masker = Masker(b"key", [pattern])
    masked = json.loads(masker.mask_payload('{"ssn": "sk-one","n":1,"token":"tk1"}'))
    assert masked == {"ssn": masker.get_pseudonym("sk-one"), "n": 1, "token": masker.get_pseudonym("tk1")}


_FRAGMENTS = [
    "password",
    "token=",
    "?key=",
    "Bearer ",
    "://",
    "@",
    '"',
    "\\",
    ":",
    " ",
    "é",
    "İ",
    "\n",
    "a1b2c3d4",
    "%2F",
    "'",
]
_TEXT = st.lists(st.sampled_from(_FRAGMENTS), max_size=6).map("".join)
_JSON = st.recursive(
    _TEXT | st.integers(-(10**12), 10**12) | st.floats(0, 1e9) | st.none(),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["password", "a", "apiKey"]), inner)
        | inner.map(json.dumps)
    ),
    max_leaves=8,
)


def _get_type_structure(value):
    if isinstance(value, dict):
        return {name: _get_type_structure(item) for name, item in value.items()}
    return list(map(_get_type_structure, value)) if isinstance(value, list) else type(value)


@given(_JSON, st.booleans())
@settings(derandomize=True, max_examples=400, deadline=None)
def test_masking_preserves_json_structure(value, ascii_only):
    masked = Masker(b"key").mask_payload(json.dumps(value, ensure_ascii=ascii_only))
    assert _get_type_structure(json.loads(masked)) == _get_type_structure(value)


@pytest.mark.parametrize("number", ["-1001234567890", "1001234567890", "1234567.125e+30"])
def test_secret_echoed_as_number_gets_numeric_pseudonym(number):
    masked = json.loads(Masker().mask_payload(f'{{"sessionId": "{number}", "chat": {number}}}'))
    assert is_masked(masked["sessionId"]) and masked["chat"] == int(masked["sessionId"])


@given(_TEXT.map("x{}".format), st.integers(0, 1))
@settings(derandomize=True, deadline=None)
def test_json_nested_in_string_is_masked(secret, depth):
    text = json.dumps({"password": secret, "next": "kept"})
    masked = json.loads(Masker().mask_payload(json.dumps(text) if depth else text))
    masked = json.loads(masked) if depth else masked
    assert is_masked(masked["password"])
    assert masked["next"] == "kept"


@pytest.mark.parametrize(
    ("session_id", "previous", "flags"),
    [
        ("", None, ("empty",)),
        ("2", "1", ("short", "counting")),
        ("session-100", "session-99", ("counting",)),
        ("65f0c1d9e7b424a8693d1c30", "65f0c1d9e7b424a8693d1c2f", ("counting",)),
        ("a session é", None, ("invalid-characters",)),
        ("node1-5f0c1d9e7b42", "node1-9a7e3c510d64", ()),
        ("s-1799400000123", "s-1799399990001", ("timestamp",)),
        ("same-again", "same-again", ()),
    ],
)
def test_session_id_gives_expected_flags(session_id, previous, flags):
    assert get_session_id_flags(session_id, previous) == flags


@pytest.mark.parametrize(
    "text",
    [
        "at http://127.0.0.1:3001",
        "at http://localhost:80.",
        "at http://[::1]",
        '{"token": {"type": "string", "x": "abc',
    ],
)
def test_text_resembling_truncated_secret_is_unchanged(masker, text):
    assert masker.mask_text(text) == text
