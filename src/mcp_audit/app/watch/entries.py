"""Finds the servers in a client's configuration, and computes the edits that route them through us and back."""

import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePath

from mcp_audit.app.stdio_hub import WRAPPER_ARGUMENTS
from mcp_audit.app.watch.jsonc import Edit, Node
from mcp_audit.errors import UserError
from mcp_audit.privacy.credentials import find_url_secrets
from mcp_audit.transports.listener import split_upstream_url

_CONTAINER_KEYS = ("mcpServers", "servers")
_URL_KEYS = ("url", "serverUrl", "httpUrl")
_PREFIX_LENGTH = len(WRAPPER_ARGUMENTS) + 3  # with the socket, the name and "--"
_VARIABLE = re.compile(r"\$\{(?:env:)?([^}]*?)(?::-([^}]*))?\}")
# The scheme and the authority. A variable may contain any character, and may hold the whole URL.
_URL_PREFIX = re.compile(r"(?:[A-Za-z]+://)?(?:\$\{[^}]*\}|[^/?#])*")


@dataclass(frozen=True, slots=True)
class StdioEntry:
    name: str
    command: Node
    arguments: Node | None


@dataclass(frozen=True, slots=True)
class HttpEntry:
    name: str
    node: Node
    prefix: str  # the part of the configured URL that is replaced, with its variables
    prefix_url: str  # `prefix` with its variables expanded

    @property
    def url(self) -> str:
        return self.prefix_url + _expand_variables(self.node.value[len(self.prefix) :])


@dataclass(frozen=True, slots=True)
class SkippedEntry:
    name: str
    reason: str


type Entry = StdioEntry | HttpEntry | SkippedEntry


def list_entries(root: Node) -> list[Entry]:
    entries: dict[str, Entry] = {}
    for key, members in _list_servers(root):
        name, number = key, 1
        while name in entries:
            number += 1
            name = f"{key} {number}"
        entries[name] = _classify_entry(name, members)
    return list(entries.values())


def wrap_command(entry: StdioEntry, wrapper_prefix: Sequence[str]) -> list[Edit]:
    """The original command moves into `args` as it was typed, where clients expand the same variables."""
    command, arguments = entry.command, entry.arguments
    program, *words = map(json.dumps, wrapper_prefix)
    inserted = ", ".join([*words, command.source])
    if arguments is None:
        return [(command.start, command.end, f'{program}, "args": [{inserted}]')]
    inserted += ", " * bool(arguments.value)
    return [(command.start, command.end, program), (arguments.start + 1, arguments.start + 1, inserted)]


def redirect_url(entry: HttpEntry, proxy_prefix: str) -> Edit:
    return _replace_prefix(entry.node, entry.prefix, proxy_prefix)


def list_restoring_edits(root: Node, url_prefixes: Mapping[str, str], names_without_args: Sequence[str]) -> list[Edit]:
    """Undo `wrap_command` and `redirect_url` wherever their results still are, even in a renamed or copied entry.

    url_prefixes: maps each prefix that we wrote to the original one.
    """
    edits: list[Edit] = []
    for _, members in _list_servers(root):
        if "command" in members and "args" in members:
            edits += _unwrap_command(members["command"], members["args"], names_without_args)
        for node in (members[key] for key in _URL_KEYS if key in members and isinstance(members[key].value, str)):
            for written, original in url_prefixes.items():
                if node.value.startswith(written) and not node.value[len(written) :][:1].isdigit():
                    edits.append(_replace_prefix(node, written, original))
    return edits


def _list_servers(root: Node) -> Iterator[tuple[str, dict[str, Node]]]:
    """VS Code's settings.json nests its servers under "mcp", and ~/.claude.json has more under each project."""
    members = root.get_members()
    scopes = [("", members)]
    if "mcp" in members:
        scopes.append(("", members["mcp"].get_members()))
    if "projects" in members:
        projects = members["projects"].get_members()
        scopes += [(f"{PurePath(path).name}/", project.get_members()) for path, project in projects.items()]
    for name_prefix, scope in scopes:
        for container in (scope[key] for key in _CONTAINER_KEYS if key in scope):
            for name, server in container.get_members().items():
                yield name_prefix + name, server.get_members()


def _classify_entry(name: str, members: dict[str, Node]) -> Entry:
    values = {key: node.value for key, node in members.items()}
    if values.get("disabled") is True:
        return SkippedEntry(name, "it is disabled")
    url_key = next((key for key in _URL_KEYS if isinstance(values.get(key), str) and values[key]), None)
    has_command = isinstance(values.get("command"), str) and bool(values["command"])
    if has_command and (url_key is None or values.get("type", "stdio") == "stdio"):
        if not isinstance(values.get("args", []), list):
            return SkippedEntry(name, 'its "args" is not an array')
        return StdioEntry(name, members["command"], members.get("args"))
    if url_key is None:
        return SkippedEntry(name, 'it has no "command" or "url"')
    return _classify_url(name, members[url_key])


def _classify_url(name: str, node: Node) -> HttpEntry | SkippedEntry:
    prefix = next(_URL_PREFIX.finditer(node.value))[0]
    prefix_url = _expand_variables(prefix)
    if variable := _VARIABLE.search(prefix_url):
        return SkippedEntry(name, f"the host of its URL depends on {variable[0]}, which is not set here")
    try:
        _, path = split_upstream_url(prefix_url)
    except UserError as error:
        return SkippedEntry(name, str(error))
    if "?" in path or find_url_secrets(prefix_url):
        return SkippedEntry(name, "its URL comes from a variable, and may hold a secret that must not enter the file")
    return HttpEntry(name, node, prefix, prefix_url)


def _expand_variables(text: str) -> str:
    """Expand ${NAME}, ${NAME:-default} and ${env:NAME}. Any other variable stays."""
    return _VARIABLE.sub(lambda match: os.environ.get(match[1], match[0] if match[2] is None else match[2]), text)


def _replace_prefix(node: Node, old_prefix: str, new_prefix: str) -> Edit:
    return node.start, node.end, json.dumps(new_prefix + node.value[len(old_prefix) :])


def _unwrap_command(command: Node, arguments: Node, names_without_args: Sequence[str]) -> list[Edit]:
    words = arguments.value if isinstance(arguments.value, list) else []
    if tuple(words[: len(WRAPPER_ARGUMENTS)]) != WRAPPER_ARGUMENTS or len(words) <= _PREFIX_LENGTH:
        return []
    elements = arguments.list_children()
    original, name = elements[_PREFIX_LENGTH], words[_PREFIX_LENGTH - 2]
    plain_text, is_last = arguments.plain_text, len(elements) == _PREFIX_LENGTH + 1
    if (
        is_last
        and name in names_without_args
        and re.fullmatch(r'\s*,\s*"args"\s*:\s*', plain_text[command.end : arguments.start])
    ):
        return [(command.start, arguments.end, original.source)]
    if is_last:
        end = original.end
    else:  # the comma goes too, and the space that `wrap_command` wrote after it
        end = plain_text.index(",", original.end) + 1
        end += plain_text[end] == " "
    return [(command.start, command.end, original.source), (elements[0].start, end, "")]
