import click

from mcp_audit.cli.options import complete_rule


@click.command()
@click.argument("rule_id", metavar="[ID]", required=False, shell_complete=complete_rule)
@click.option("--format", type=click.Choice(["text", "json"]), default="text")
def command(rule_id: str | None, format: str) -> None:
    """List the rules, or explain one.

    \b
    Examples:
      mcp-audit rules | grep session
      mcp-audit rules retry-ignored
    """
    import difflib
    import json

    from mcp_audit.audit.conformance.table import get_check_ids
    from mcp_audit.errors import UserError
    from mcp_audit.rules import reference
    from mcp_audit.rules.registry import load_built_in_rules

    rules = load_built_in_rules().rules
    if rule_id is not None and rule_id not in rules:
        suggestions = difflib.get_close_matches(rule_id, rules, 1)
        raise UserError(f"there is no rule {rule_id}" + (f"; did you mean {suggestions[0]}?" if suggestions else ""))
    selected_rules = [rules[rule_id]] if rule_id else list(rules.values())
    if format == "json":
        entries = [reference.describe_rule(rule) | {"conformance": get_check_ids(rule.id)} for rule in selected_rules]
        click.echo(json.dumps(entries, indent=2))
    else:
        click.echo(
            reference.render_rule_text(selected_rules[0]) if rule_id else reference.render_rule_list(selected_rules)
        )
