import json
import re
import time

import pytest
from privacy.secret_corpus import NON_SECRETS, SECRETS, generate_value
from privacy.tool_corpus import NON_SECRETS as TOOL_NON_SECRETS
from privacy.tool_corpus import SECRET_FORMS

from mcp_audit.privacy.masking import Masker


def encode_layers(text):
    """`text` alone, in a JSON string, and in JSON nested in JSON strings."""
    single_encoded = json.dumps({"text": text})
    double_encoded = json.dumps({"text": single_encoded}).replace("/", "\\/")
    return [text, single_encoded, double_encoded, f"event: message\ndata: {json.dumps([double_encoded])}\n\n"]


def test_corpus_has_at_least_200_secrets_and_200_non_secrets():
    assert len(set(SECRETS)) >= 200
    assert len(set(NON_SECRETS)) >= 200


@pytest.mark.parametrize(("text", "secret"), SECRETS, ids=range(len(SECRETS)))
def test_secret_is_masked_in_every_encoding_and_json_stays_valid(text, secret):
    layers = encode_layers(text)
    masked = [Masker(b"key").mask_payload(layer) for layer in layers]
    assert [layer for layer in masked if secret[:8] in layer or secret[-6:] in layer] == []
    assert json.loads(masked[1])["text"] == json.loads(json.loads(masked[2])["text"])["text"] == masked[0]
    assert Masker(b"key").mask_payload(masked[1]) == masked[1]


@pytest.mark.parametrize("text", NON_SECRETS)
def test_non_secret_is_unchanged_in_every_encoding(text):
    for layer in encode_layers(text):
        assert Masker().mask_payload(layer) == layer


def serialize_form(form):
    return form if type(form) is str else json.dumps(form)


@pytest.mark.parametrize("form", list(map(serialize_form, SECRET_FORMS)))
def test_secret_in_tool_traffic_is_masked_in_every_encoding(form):
    secret = "".join(f"{letter}{letter.lower()}{index}" for index, letter in enumerate("ZVLXRYN"))
    test_secret_is_masked_in_every_encoding_and_json_stays_valid(form.replace("§", secret), secret)


@pytest.mark.parametrize("text", list(map(serialize_form, TOOL_NON_SECRETS)))
def test_non_secret_in_tool_traffic_is_unchanged_in_every_encoding(text):
    test_non_secret_is_unchanged_in_every_encoding(text)


def render_kubectl_outputs(kind, value):
    """Return one object and a list of objects, as JSON and YAML. kubectl sorts their members by name."""
    data = {"ca.crt": "QUJD" * 1000, "db": value}
    item = {"apiVersion": "v1", "data": data, "immutable": True, "kind": kind, "metadata": {"name": "app"}}
    lines = ["apiVersion: v1", "data:", *(f"  {name}: {text}" for name, text in data.items()), f"kind: {kind}"]
    list_item = "\n  ".join([*lines[:-1], "immutable: true", lines[-1], "metadata:", "  name: app"])
    return [
        json.dumps(item, separators=(",", ":")),
        json.dumps({"apiVersion": "v1", "items": [item, item], "kind": "List"}, indent=4),
        "\n".join(lines),
        "\r\n".join(lines),
        f"apiVersion: v1\nitems:\n- {list_item}\n- {list_item}\nkind: List\n",
    ]


@pytest.mark.parametrize("index", range(5))
def test_kubernetes_data_before_kind_is_masked_only_for_secret(index):
    value = "czNjcjN0LXBhc3N3MHJk"
    test_secret_is_masked_in_every_encoding_and_json_stays_valid(render_kubectl_outputs("Secret", value)[index], value)
    test_non_secret_is_unchanged_in_every_encoding(render_kubectl_outputs("ConfigMap", value)[index])


@pytest.mark.parametrize("text", ['{"pin": 4821}', '{"cardPin": "4821"}', "SIM_PIN=4821", "pin: 4821"])
def test_numeric_pin_is_masked(text):
    assert not re.search(r"\b4821\b", Masker(b"key").mask_payload(text))


def test_secret_at_end_of_large_message_is_masked_where_it_is_quoted():
    masker, secret = Masker(), generate_value(20)
    masker.learn_fields(json.dumps({"padding": "a " * 100_000, "password": secret}).encode())
    assert masker.mask_text(f"unknown ID {secret}") == f"unknown ID {masker.get_pseudonym(secret)}"


def measure_cpu_seconds(function, *arguments):
    start = time.process_time()
    function(*arguments)
    return time.process_time() - start


@pytest.mark.parametrize(
    "unit",
    [
        *("token=", "token=a.b(", '"token":{', '"token":[', "password: ", "<token>", "?key=", "://a:", "://a:b@"),
        *("eyJ", "-eyJ", "sk-", "bearer ", "curl ", '\\"token', '"token ', "token%3D", "Cookie: a=", "passphrase: a "),
        *(
            "key=",
            "key=Zk3Vq8Lm2Xw9Rt5.",
            "a:b@tcp(",
            '"kty"',
            "kind: Secret\n",
            " apiVersion: v1\n data:\n",
            '"v1","data":{',
            "http ",
            "\\u0077",
            "chpasswd",
            "pin=",
        ),
    ],
)
def test_time_is_linear_for_repetitive_input(unit):
    short, long = (measure_cpu_seconds(Masker().mask_payload, unit * count) for count in (2000, 16000))
    assert long < 24 * short + 0.05


def test_2000_remembered_values_are_masked_in_under_a_second():
    masker, secrets = Masker(), [f"{generate_value(12)}/{generate_value(12)}" for _ in range(2000)]
    for secret in secrets:
        masker.learn_headers({"x-api-key": secret})
    text = json.dumps([f"row {secret} and some other text" for secret in secrets]).replace("/", "\\/")
    assert measure_cpu_seconds(masker.mask_payload, text) < 1
    assert json.loads(masker.mask_payload(text)) == [
        f"row {masker.get_pseudonym(secret_value)} and some other text" for secret_value in secrets
    ]


def test_index_evicts_oldest_secret_but_not_exchange_secret():
    masker, secrets = Masker(), [generate_value(4000) for _ in range(2)]
    for secret in (secrets[0], *(f"{secrets[1]}{number:012}" for number in range(7000)), secrets[1]):
        masker.learn_headers({"x-api-key": secret})
    assert masker.mask_payload(" ".join(secrets)) == f"{secrets[0]} {masker.get_pseudonym(secrets[1])}"
    assert masker.mask_payload(secrets[0], secrets[:1]) == masker.get_pseudonym(secrets[0])
