from typing import Any

import click

_port_option = click.option("--port", type=int, help="The port of the proxy, if several are running.")


def _send_command(port: int | None, command_name: str, *args: object) -> Any:
    from mcp_audit.admin.control.client import send_command

    return send_command(port, command_name, *args)


def _print_escaped(text: str) -> None:
    from mcp_audit.reports.escaping import escape_control_characters

    click.echo(escape_control_characters(text))


@click.group()
def command() -> None:
    """Change the faults of a running proxy.

    This works for the same user on the same machine, and never through the proxied port.

    \b
    Examples:
      mcp-audit fault add cut:after=2
      mcp-audit fault cut
      mcp-audit fault kinds
    """


@command.command("add")
@click.argument("specs", metavar="SPEC...", nargs=-1, required=True)
@_port_option
def add_faults(specs: tuple[str, ...], port: int | None) -> None:
    """Arm faults."""
    from mcp_audit.faults.registry import parse_fault

    for spec in specs:
        parse_fault(spec)
    for spec in specs:
        _print_escaped(f"armed {_send_command(port, 'add', spec)}")


@command.command("list")
@_port_option
def list_faults(port: int | None) -> None:
    """Show the faults with their outcomes, and the open streams."""
    faults, streams = _send_command(port, "faults"), _send_command(port, "streams")
    _print_escaped("Faults:" if faults else "No faults.")
    for fault in faults:
        state = f"fired {fault['fired']}x, {fault['outcome']}: {fault['detail']}" if fault["fired"] else "not fired yet"
        _print_escaped(f"  {fault['spec']}  [{'armed' if fault['armed'] else 'done'}]  {state}")
    _print_escaped("Open streams:" if streams else "No open streams.")
    for stream in streams:
        _print_escaped(
            "  {exchange:>4}  {what}, session {session}, {events} events, open for {age:.0f} s".format(**stream)
        )


@command.command("clear")
@_port_option
def clear_faults(port: int | None) -> None:
    """Disarm every fault, end an outage, and restore expired sessions."""
    _print_escaped(f"disarmed {_send_command(port, 'clear')}")


@command.command("cut")
@click.argument("stream", type=int, required=False)
@click.option("--how", type=click.Choice(["abort", "reset"]), default="abort", show_default=True)
@_port_option
def cut_stream(stream: int | None, how: str, port: int | None) -> None:
    """Cut an open stream now: STREAM from `fault list`, or the newest that a call waits on."""
    _print_escaped(f"cut {_send_command(port, 'cut', stream, how)['what']}")


@command.command("kinds")
def print_fault_kinds() -> None:
    """Explain each kind of fault and its keys."""
    from mcp_audit.faults.reference import render_faults_text

    click.echo(render_faults_text())
