"""The paths that avoid decoding or rescanning give the same results as the plain ones."""

import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mcp_audit.privacy import escapes, masking, scan_cache
from mcp_audit.privacy.escapes import JSON_ESCAPE, PERCENT_ESCAPE, DecodedText, Span
from mcp_audit.privacy.masking import Masker

KNOWN_SECRETS = ["Zq8xK2mP9vL4", "p@ss/wörd 12345", "Geheimnis-größer", "!#$%&*()+!"]
FRAGMENTS = [
    *KNOWN_SECRETS,
    *("p%40ss%2Fw%C3%B6rd+12345", "password: hunter2x9", "https://bob:s3cr3tpw@db/x", "ghp_" + "a1B2" * 9),
    *('{"token":"aB3dE5fG7h"}', "Köln", "😀", "\n", " ", '"', "\\", "text " * 500),
]
texts = st.lists(st.sampled_from(FRAGMENTS), max_size=6).map("".join)


def create_masker(known_secret, filler_count):
    """With a large `filler_count`, `known_secret` is in an automaton; otherwise it is pending."""
    masker = Masker(b"key")
    for secret in [known_secret, *(f"filler-{index}-a1B2c3" for index in range(filler_count))]:
        masker.learn_fields(json.dumps({"password": secret}).encode())
    return masker


@given(
    st.lists(texts, min_size=1, max_size=3),
    st.sampled_from(["id: é1\ndata: {}\n\n", "data:{}\r\n\r\n", "{}\n", ": token=Xy7Zk9Qw2Lp\ndata: {}\n\n"]),
    st.booleans(),
    st.sampled_from(KNOWN_SECRETS),
    st.sampled_from([0, 20]),
)
def test_mask_bytes_with_scan_cache_equals_mask_payload(values, template, is_ascii, known_secret, filler_count):
    messages = [json.dumps({"result": {"text": value}}, ensure_ascii=is_ascii) for value in values]
    chunk = "".join(map(template.format, messages))
    masker, reference = create_masker(known_secret, filler_count), create_masker(known_secret, filler_count)
    masker.enable_scan_cache()
    for message in messages:
        masker.learn_fields(message.encode())
    assert masker.mask_bytes(chunk.encode(), []).decode() == reference.mask_payload(chunk)


def test_learned_message_is_not_scanned_again(monkeypatch):
    raw = json.dumps({"text": "x " * 2000, "password": "hunter2"}).encode()
    masker = Masker()
    masker.enable_scan_cache()
    masker.learn_fields(raw)
    monkeypatch.setattr(scan_cache, "find_secret_spans_in_bytes", pytest.fail)
    assert b"hunter2" not in masker.mask_bytes(b"id: 1\ndata: %b\n\n" % raw, [])


def test_message_with_same_length_and_ends_does_not_reuse_spans():
    public, secret = (
        json.dumps({"a": "x " * 1000, name: "hunter2", "b": "y " * 1000}).encode() for name in ("nickname", "password")
    )
    masker = Masker()
    masker.enable_scan_cache()
    masker.learn_fields(public)
    assert b"hunter2" not in masker.mask_bytes(secret, [])


@given(
    st.lists(st.sampled_from(["a", "abcdef", "é", '"', "\\", "\\n", "\\ud83d", "\\ude00", "%C3", "%B6", "%41"])),
    st.sampled_from([JSON_ESCAPE, PERCENT_ESCAPE]),
)
def test_decoding_in_blocks_equals_decoding_each_escape(parts, pattern):
    encoded = "".join(parts)
    expected = [match.span() for match in re.finditer(f"{pattern.pattern}|.", encoded)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(escapes, "_BLOCK_CHARS", 1)
        decoded = DecodedText(encoded, pattern)
    assert [decoded.map_span(Span(index, index + 1, ""))[:2] for index in range(len(decoded.text))] == expected


def test_field_secrets_of_large_message_are_scanned_once(monkeypatch):
    first, second = (json.dumps({"text": "x " * 2000, "password": value}).encode() for value in ("abc", "xyz"))
    assert (masking.find_field_secrets(first), masking.find_field_secrets(second)) == (["abc"], ["xyz"])
    monkeypatch.setattr(masking, "find_secret_spans_in_bytes", pytest.fail)
    assert masking.find_field_secrets(second) == ["xyz"]
