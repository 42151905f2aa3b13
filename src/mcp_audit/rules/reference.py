"""Renders the rule reference from rule metadata: as terminal text, as JSON, and as Markdown for docs/rules.md."""

import textwrap
from collections.abc import Iterable
from itertools import groupby
from typing import Any

from mcp_audit.protocol.revisions import REVISIONS
from mcp_audit.rules.rule import Rule


def _format_party(rule: Rule) -> str:
    return rule.party or "either side"


def _format_scope(rule: Rule) -> str:
    revisions = [revision for revision in REVISIONS if revision in rule.revisions]
    revision_range = (
        "every revision"
        if len(revisions) == len(REVISIONS)
        else " to ".join(dict.fromkeys([revisions[0], revisions[-1]]))
    )
    severity_overrides = "".join(
        f" ({severity} in {', '.join(revision for revision, _ in group)})"
        for severity, group in groupby(rule.severities.items(), lambda item: item[1])
    )
    return f"{rule.severity}{severity_overrides}; {_format_party(rule)}; {revision_range}; {', '.join(rule.transports)}"


def _list_sections(rule: Rule) -> list[tuple[str, str]]:
    sections = ("Why it matters", rule.why), ("Fix", rule.fix), ("Not flagged", rule.legal), ("Spec", rule.spec)
    return [(title, text) for title, text in sections if text]


def describe_rule(rule: Rule) -> dict[str, Any]:
    return {
        "rule": rule.id,
        "severity": rule.severity,
        "party": rule.party or "either",
        "topic": rule.topic,
        "revisions": [revision for revision in rule.revisions if revision],
        "transports": rule.transports,
        "summary": rule.summary,
        "why": rule.why,
        "fix": rule.fix,
        "legal": rule.legal,
        "spec": rule.spec,
    }


def render_rule_list(rules: Iterable[Rule]) -> str:
    return "\n".join(f"{rule.id:<38} {rule.severity:<8} {rule.party or 'either':<7} {rule.summary}" for rule in rules)


def render_rule_text(rule: Rule) -> str:
    paragraphs = [rule.summary, *(f"{title}: {text}" for title, text in _list_sections(rule))]
    wrapped_paragraphs = (
        textwrap.fill(text, 100, break_long_words=False, break_on_hyphens=False) for text in paragraphs
    )
    return "\n\n".join([f"{rule.id}\n{_format_scope(rule)}", *wrapped_paragraphs])


def render_rules_markdown(rules: Iterable[Rule]) -> str:
    parts = []
    for topic, group in groupby(rules, lambda rule: rule.topic):
        parts.append(f"## {topic.replace('_', '-')}")
        for rule in group:
            parts += [f"### {rule.id}", f"{rule.summary} *({_format_scope(rule)})*"]
            parts.append("\n".join(f"- **{title}:** {text}" for title, text in _list_sections(rule)))
    return "\n\n".join(parts) + "\n"
