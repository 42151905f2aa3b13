import click


@click.command()
def command() -> None:
    """Print the path of the script for `mitmdump -s`.

    \b
    Example:
      mitmdump -s "$(mcp-audit addon-path)"
    """
    from mcp_audit.app.addon import get_script_path

    click.echo(get_script_path())
