"""Editing a client's configuration and restoring it, in process."""

import json
import os
import stat

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mcp_audit.app.stdio_hub import WRAPPER_ARGUMENTS
from mcp_audit.app.watch import config_file as config_file_module
from mcp_audit.app.watch.config_file import Journal, open_config_file
from mcp_audit.app.watch.entries import HttpEntry, SkippedEntry, StdioEntry, list_entries, redirect_url, wrap_command
from mcp_audit.app.watch.jsonc import apply_edits, parse_document
from mcp_audit.errors import UserError
from mcp_audit.transports.stdio.server_name import derive_server_name

CONFIG = """\ufeff// servers, "quoted"
{
  "inputs": [{"id": "key", "password": true},],
  "servers": {
    /* no args */ "a": {"command": "a-server", "env": {"TOKEN": "${input:key}"}},
    "b": {"args": [], "command": "${HOME}/b"},
    "c": {"command": "npx", "args": [ // the package
      "-y", "c//d",
    ],},
    "d": {"type": "http", "url": "https://d.example:8443/mcp?key=${input:key}"},
    "e": {"url": "${WATCH_TEST_BASE:-https://e.example/v1}/mcp"},
    "f": {"command": "f", "disabled": true},
  },
}
""".replace("\n", "\r\n")


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "state"))
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "mcp.json").write_bytes(CONFIG.encode())
    return tmp_path / "mcp.json"


def edit_file(config_file):
    text, root = config_file.read_document()
    journal, edits = Journal(text), []
    for port, entry in enumerate(list_entries(root), 5000):
        if isinstance(entry, StdioEntry):
            edits += wrap_command(entry, ["/python", *WRAPPER_ARGUMENTS, "/hub", entry.name, "--"])
            journal.names_without_args += [entry.name] * (entry.arguments is None)
        elif isinstance(entry, HttpEntry):
            edits.append(redirect_url(entry, f"http://127.0.0.1:{port}"))
            journal.url_prefixes[f"http://127.0.0.1:{port}"] = entry.prefix
    config_file.write_edited(journal, apply_edits(text, edits))


def read_servers(path):
    return parse_document(path.read_bytes().decode()).value["servers"]


def restore_file(path):
    with open_config_file(path) as config_file:
        return config_file.restore()


@pytest.fixture
def edited_path(path):
    with open_config_file(path) as config_file:
        edit_file(config_file)
    return path


def test_edit_changes_only_commands_and_url_prefixes(edited_path):
    servers = read_servers(edited_path)
    assert servers["a"]["env"] == {"TOKEN": "${input:key}"} and servers["a"]["args"][-2:] == ["--", "a-server"]
    assert servers["b"]["args"][-1] == "${HOME}/b" and servers["c"]["args"][-3:] == ["npx", "-y", "c//d"]
    assert servers["d"]["url"] == "http://127.0.0.1:5003/mcp?key=${input:key}"
    assert servers["f"] == {"command": "f", "disabled": True}
    assert b"// the package\r\n" in edited_path.read_bytes()


def test_untouched_file_is_restored_byte_for_byte(edited_path):
    assert restore_file(edited_path) and edited_path.read_bytes() == CONFIG.encode()
    assert not restore_file(edited_path)


@pytest.mark.parametrize(
    ("old", "new"),
    [('"-y",', '"-y", "--new",'), ('"c":', '"renamed":'), ("/mcp?", "/v2?"), ("// servers", "// mine"), ("\r\n", "\n")],
)
def test_user_edit_survives_restore(edited_path, old, new):
    edited_path.write_bytes(edited_path.read_bytes().replace(old.encode(), new.encode()))
    assert restore_file(edited_path) and edited_path.read_bytes() == CONFIG.replace(old, new).encode()


def test_file_reformatted_by_client_is_restored_to_equal_values(edited_path):
    edited_path.write_text(json.dumps(parse_document(edited_path.read_bytes().decode()).value, indent=4))
    assert restore_file(edited_path) and read_servers(edited_path) == parse_document(CONFIG).value["servers"]


def test_file_broken_by_user_is_left_alone_and_restored_once_fixed(edited_path):
    edited = edited_path.read_bytes()
    edited_path.write_bytes(edited + b"}")
    with pytest.raises(UserError, match=r"line 15, .*--restore"):
        restore_file(edited_path)
    assert edited_path.read_bytes() == edited + b"}"
    edited_path.write_bytes(edited)
    assert restore_file(edited_path) and edited_path.read_bytes() == CONFIG.encode()


@pytest.mark.parametrize("call_number", range(1, 12))
def test_kill_at_each_file_operation_loses_nothing(path, call_number):
    """A child process dies before the Nth of its flushes, renames and removals."""
    if (pid := os.fork()) == 0:
        remaining = iter(range(call_number - 1))

        def wrap_function(function):
            return lambda *args: os._exit(9) if next(remaining, None) is None else function(*args)

        os.fsync, os.replace, os.unlink = map(wrap_function, (os.fsync, os.replace, os.unlink))
        with open_config_file(path) as config_file:
            edit_file(config_file)
            config_file.restore()
        os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == (9 if call_number < 11 else 0)
    assert read_servers(path).keys() == set("abcdef")
    restore_file(path)
    assert path.read_bytes() == CONFIG.encode()
    assert [file.suffix for file in path.parent.rglob("*") if file.is_file() and file != path] == [".lock"]


def test_mode_and_symlink_are_kept_and_backup_is_private(path):
    path.chmod(0o640)
    (link := path.with_name("link.json")).symlink_to(path)
    with open_config_file(link) as config_file:
        edit_file(config_file)
        assert stat.S_IMODE(config_file.journal_path.stat().st_mode) == 0o600
    assert link.is_symlink() and stat.S_IMODE(path.stat().st_mode) == 0o640 and b"/hub" in path.read_bytes()


def test_second_watch_on_same_file_is_rejected(path):
    with open_config_file(path), pytest.raises(UserError, match="another `mcp-audit watch`"):
        restore_file(path)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b'{\n"servers": {\n"a": {} "b": {}}}', "line 3, column 9: invalid JSON: Expecting ',' delimiter"),
        ("{\n“servers”: {}}".encode(), r"line 2, .*found '\\u201c'"),
        (b"", "is empty"),
        (b'{"servers": [,]}', "line 1, column 14"),
        ("{}".encode("utf-16"), "line 1: the encoding is not UTF-8"),
        (b"[" * 200_000, "nested too deeply"),
        (b" " * 2000, "larger than the limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unparsable_file_is_left_alone_with_line_and_cause(path, content, cause, monkeypatch):
    monkeypatch.setattr(config_file_module, "MAX_FILE_BYTES", 1000 if content.isspace() else 1 << 20)
    path.write_bytes(content)
    with pytest.raises(UserError, match=cause):
        restore_file(path)
    assert path.read_bytes() == content


@pytest.mark.parametrize(
    ("url", "reason"),
    [("https://${input:host}/mcp", "not set"), ("${WATCH_TEST_URL}", "secret"), ("ws://a.example", "must look like")],
)
def test_url_that_cannot_be_redirected_is_skipped(url, reason, monkeypatch):
    monkeypatch.setenv("WATCH_TEST_URL", "https://a.example/mcp?key=1")
    [entry] = list_entries(parse_document(json.dumps({"mcpServers": {"a": {"url": url}}})))
    assert isinstance(entry, SkippedEntry) and reason in entry.reason


def test_nested_servers_get_distinct_names():
    servers = {"mcpServers": {"a": {"command": "x"}}}
    document = servers | {"mcp": {"servers": servers["mcpServers"]}, "projects": {"/home/app": servers}}
    assert [entry.name for entry in list_entries(parse_document(json.dumps(document)))] == ["a", "a 2", "app/a"]


JSON_VALUES = st.recursive(
    st.none() | st.integers() | st.text('a"\\/*,]}\n é'),
    lambda values: st.lists(values) | st.dictionaries(st.text('a"/,'), values),
    max_leaves=12,
)


@given(JSON_VALUES, st.sampled_from(["", ' /* ", ] */ ', '// "\r\n']), st.booleans())
def test_comments_and_trailing_commas_change_neither_values_nor_positions(value, comment, has_trailing_commas):
    def render_value(item):
        if not isinstance(item, list | dict):
            return json.dumps(item)
        is_list = isinstance(item, list)
        parts = [render_value(x) if is_list else f"{json.dumps(x)}:{comment}{render_value(item[x])}" for x in item]
        body = f"{comment},".join(parts) + "," * bool(parts and has_trailing_commas) + comment
        return f"[{body}]" if is_list else f"{{{body}}}"

    text = comment + render_value(value) + comment
    nodes = [parse_document(text)]
    assert nodes[0].value == value
    for node in nodes:
        assert parse_document(text[node.start : node.end]).value == node.value
        nodes += node.list_children()


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("/usr/bin/python3 server.py", "python3 server.py"),
        ("python -m pkg.server", "python pkg.server"),
        ("npx -y @scope/server@1.2", "npx @scope/server@1.2"),
        ("server", "server"),
    ],
)
def test_server_name_shows_script_or_package(command, name):
    assert derive_server_name(command.split()) == name


@pytest.mark.parametrize("command", ["server {}", "npx pkg {}", "python -c {}", "node /{}/s.js", "npx db://u:{}@h/d"])
def test_server_name_hides_other_arguments_and_still_differs(command):
    first, second = (derive_server_name(command.format(secret).split()) for secret in ("hunter2", "hunter3"))
    assert first != second and "hunter" not in first
