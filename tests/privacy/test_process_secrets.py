import pytest

from mcp_audit.privacy.process_secrets import mask_stderr
from mcp_audit.util.stderr_tail import StderrTail


@pytest.mark.parametrize(
    ("environment", "command", "secret"),
    [
        ({"ACME_LICENSE": "q7Lm2-xPw94-zzR1"}, [], "q7Lm2-xPw94-zzR1"),
        ({"DB_PASSWORD": "swordfish"}, [], "swordfish"),
        ({"DATABASE": "postgres://app:Xk29fjq0Zp@db.test/app"}, [], "Xk29fjq0Zp"),
        ({"OPTIONS": '{"api_key": "Xk29fjq0Zp11"}'}, [], "Xk29fjq0Zp11"),
        ({"CERTIFICATE": "first line\nTm90IGEga2V5IGF0IGFsbA9"}, [], "Tm90IGEga2V5IGF0IGFsbA9"),
        ({}, ["server", "--api-key", "Xk29fjq0Zp"], "Xk29fjq0Zp"),
        ({}, ["server", "--token=Xk29fjq0Zp"], "Xk29fjq0Zp"),
    ],
)
def test_secret_of_process_is_masked(environment, command, secret):
    masked = mask_stderr(f"rejected {secret} at start", environment, command)
    assert secret not in masked and masked.startswith("rejected ") and masked.endswith(" at start")


def test_paths_and_plain_words_are_kept():
    text = 'File "/home/ada/server.py", line 3, in production'
    assert mask_stderr(text, {"HOME": "/home/ada", "MODE": "production", "LEVEL": "3"}, ["python", "server.py"]) == text


def test_tail_excludes_rest_of_evicted_line():
    tail = StderrTail()
    for data in (b"x" * 20_000 + b"password=abc", b"def\nlast ", b"line\n"):
        tail.append(data)
    assert tail.get_text() == "last line"
