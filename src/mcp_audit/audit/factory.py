"""Creates an audit from settings, including custom rules."""

import os
import sys
import traceback
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from types import ModuleType

from mcp_audit.audit.engine import Audit
from mcp_audit.config.settings import Settings
from mcp_audit.errors import UserError
from mcp_audit.privacy.masking import Masker
from mcp_audit.protocol import hooks as on
from mcp_audit.rules.registry import RuleSet, load_built_in_rules
from mcp_audit.rules.rule import Rule
from mcp_audit.rules.validation import validate_module

KEY_ENVIRONMENT_VARIABLE = "MCP_AUDIT_KEY"  # replicas that share its value give a session the same pseudonym


def create_audit(settings: Settings, masker: Masker | None = None, rules: RuleSet | None = None) -> Audit:
    """Return an audit configured by `settings`. Audits that share a `masker` give a secret the same pseudonym."""
    audit = Audit(
        rules=rules or load_rule_set(settings.rules),
        limits=settings.limits,
        deadlines=settings.deadlines,
        masker=masker or Masker(os.fsencode(os.environ.get(KEY_ENVIRONMENT_VARIABLE, "")), settings.mask),
        severities=settings.severity,
        ignore=frozenset(settings.ignore),
    )
    learn_fields = audit.masker.learn_fields
    audit.add_listener(on.message(), lambda message: learn_fields(message.raw))
    return audit


def load_rule_set(paths: Sequence[Path]) -> RuleSet:
    """Return the built-in rules and those in the Python files `paths`. Raise UserError if a file is invalid."""
    rule_set = load_built_in_rules()
    try:
        for path in paths:
            rule_set = rule_set.merge_modules([_execute_rule_file(path.resolve())])
        for path in paths:  # `unless` may name a rule of a later file
            validate_module(_execute_rule_file(path.resolve()), rule_set.rules)
    except ValueError as error:
        raise UserError(f"{path}: {error}") from error
    return rule_set


@cache
def _execute_rule_file(path: Path) -> ModuleType:
    name = f"_mcp_audit_rules_{_execute_rule_file.cache_info().misses}"
    module = sys.modules[name] = ModuleType(name)  # dataclasses look the module up in sys.modules
    module.__file__ = str(path)
    try:
        exec(compile(path.read_bytes(), path, "exec"), vars(module))
    except (Exception, SystemExit) as error:
        frames = traceback.walk_tb(error.__traceback__)
        line_numbers = [line_number for frame, line_number in frames if frame.f_code.co_filename == str(path)]
        if isinstance(error, OSError) and not line_numbers:
            raise ValueError(error.strerror) from error
        location = f"line {line_numbers[-1]}: " if line_numbers else ""
        raise ValueError(f"{location}{type(error).__name__}: {error}") from error
    if not any(isinstance(value, Rule) for value in vars(module).values()):
        raise ValueError("it defines no rule: decorate a function with mcp_audit.rules.rule")
    return module
