"""The scenarios, in execution order. Each generates traffic, which the rules evaluate."""

from mcp_audit.exercise.probe.scenario import Scenario
from mcp_audit.exercise.probe.scenarios import (
    access,
    delivery,
    features,
    resumption,
    sessions,
    stateless,
    stdio,
    tools,
    transport,
)

SCENARIOS = [
    value
    for module in (features, transport, sessions, access, stateless, tools, delivery, resumption, stdio)
    for value in vars(module).values()
    if isinstance(value, Scenario)
]
