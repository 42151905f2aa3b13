"""Loads settings, and validates the rule IDs and faults that they name."""

import os
from pathlib import Path
from typing import Any

from mcp_audit.config.loader import find_settings_file, merge_settings, read_settings_file, suggest_closest
from mcp_audit.config.settings import Settings
from mcp_audit.errors import UserError


def load_settings(config: Path | None = None, **overrides: Any) -> Settings:
    """Return the settings of `config` (default: mcp-audit.toml), with the `overrides` that are not None."""
    path = find_settings_file(config)
    file_settings = read_settings_file(path) if path else Settings()
    settings = merge_settings(file_settings, overrides)
    if rule_ids := [*settings.ignore, *settings.severity]:
        from mcp_audit.audit.factory import load_rule_set

        known_ids = load_rule_set(settings.rules).rules
        for rule_id in rule_ids:
            if rule_id not in known_ids:
                source = f"{path}: " if rule_id in (*file_settings.ignore, *file_settings.severity) else ""
                hint = suggest_closest(rule_id, known_ids) or "; `mcp-audit rules` lists them"
                raise UserError(f"{source}there is no rule called {rule_id!r}{hint}")
    return settings


def load_stdio_settings(config: Path | None, overrides: dict[str, Any]) -> Settings:
    """No file is read without `config`: the working directory may be anybody's, and settings can name code to run."""
    from mcp_audit.reports.output_paths import validate_outputs
    from mcp_audit.transports.stdio.fault_validation import validate_stdio_fault

    config = config or Path(os.devnull)
    settings = load_settings(config, **overrides)
    validate_outputs(settings, config, should_keep_previous=True, should_number_recordings=True)
    for fault in settings.fault:
        validate_stdio_fault(fault)
    return settings
