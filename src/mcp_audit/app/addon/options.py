"""The settings as mitmproxy options. Each has the prefix `mcp_`."""

import difflib
import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Optional, get_args, get_origin

from mitmproxy import ctx
from mitmproxy.addonmanager import Loader

from mcp_audit.app.settings_loader import load_settings
from mcp_audit.config.settings import Settings
from mcp_audit.errors import UserError
from mcp_audit.faults.registry import parse_fault
from mcp_audit.reports.output_paths import FileUse, validate_outputs
from mcp_audit.transports.mitm import compat

_FILE_ONLY_KEYS = ("severity", "deadlines", "limits")
_FIELDS = {f"mcp_{name}": field for name, field in Settings.model_fields.items() if name not in _FILE_ONLY_KEYS}
OPTION_NAMES = frozenset({"mcp_config", *_FIELDS})
_INPUT_OPTIONS = (
    "rfile",
    "client_replay",
    "server_replay",
    "scripts",
    "ssl_verify_upstream_trusted_ca",
    "client_certs",
)
_OUTPUT_OPTIONS = ("save_stream_file", "hardump")

_OPTIONAL_STRING: Any = Optional[str]  # noqa: UP045 (mitmproxy compares types by identity)


def declare_options(loader: Loader) -> None:
    loader.add_option("mcp_config", _OPTIONAL_STRING, None, "The settings file. Default: mcp-audit.toml, if it exists.")
    for name, field in _FIELDS.items():
        loader.add_option(name, *_get_type_and_default(field.annotation), field.description or "")


def _get_type_and_default(annotation: Any) -> tuple[Any, Any]:
    if get_origin(annotation) is list:
        return Sequence[str], []
    return (bool, False) if bool in (annotation, *get_args(annotation)) else (_OPTIONAL_STRING, None)


def _get_override(name: str) -> Any:
    """Return None for an option that was not given. An explicit `false` overrides the settings file."""
    value = getattr(ctx.options, name)
    return value if value or (value is False and compat.is_option_set(name)) else None


def read_settings() -> Settings:
    """Raise UserError for anything that mitmproxy would ignore silently."""
    options = ctx.options
    for name in compat.list_unknown_options():
        if name.startswith(("mcp_", "mcp-")):
            matches = difflib.get_close_matches(name, OPTION_NAMES, 1)
            raise UserError(f"there is no option {name}" + (f"; did you mean {matches[0]}?" if matches else ""))
    overrides = {name.removeprefix("mcp_"): _get_override(name) for name in _FIELDS}
    config = Path(options.mcp_config) if options.mcp_config else None
    settings = load_settings(config, **overrides)
    inputs, outputs = _list_option_files(_INPUT_OPTIONS), _list_option_files(_OUTPUT_OPTIONS)
    validate_outputs(settings, config, inputs=inputs, outputs=outputs, should_keep_previous=True)
    for fault in settings.fault:
        parse_fault(fault)
    return settings


def _list_option_files(names: Sequence[str]) -> list[FileUse]:
    """Return the files that mitmproxy's own options name. The value "-" is a standard stream."""
    files = []
    for name in names:
        value = getattr(ctx.options, name, None) or []
        for text in [value] if isinstance(value, str) else value:
            if name == "save_stream_file":  # "+" selects append mode, and the rest is a strftime format
                text = time.strftime(text.removeprefix("+"))
            if text != "-":
                files.append(FileUse(f"mitmproxy's {name}", Path(os.path.expanduser(text))))  # noqa: PTH111
    return files
