from pathlib import Path

import pytest

from mcp_audit.rules.registry import load_built_in_rules
from mcp_audit.rules.unchecked import UNCHECKED_REQUIREMENTS

RULES = load_built_in_rules().rules
TEST_SOURCES = "".join(path.read_text() for path in Path(__file__).parents[1].rglob("*.py"))


def test_every_rule_is_named_by_test():
    assert [
        rule_id for rule_id, rule in RULES.items() if rule.topic != "probing" and f'"{rule_id}"' not in TEST_SOURCES
    ] == []


@pytest.mark.parametrize("field_name", ["summary", "why", "fix", "legal", "spec"])
def test_every_rule_has_documentation_field(field_name):
    assert [rule_id for rule_id, rule in RULES.items() if not getattr(rule, field_name)] == []


def test_unless_and_withdrawn_by_name_existing_rules():
    referenced_ids = {cause for rule in RULES.values() for cause in (*rule.unless, rule.withdrawn_by) if cause}
    assert referenced_ids - RULES.keys() == set()


def test_unchecked_requirements_have_no_rule():
    assert UNCHECKED_REQUIREMENTS.keys() & RULES.keys() == set()
