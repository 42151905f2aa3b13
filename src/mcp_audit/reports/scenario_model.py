"""The part of the report model that describes the probe's scenarios."""

from typing import Literal

from pydantic import BaseModel, ConfigDict

type ScenarioStatus = Literal["failed", "inconclusive", "findings", "passed", "skipped"]


class ScenarioResult(BaseModel):
    """The result of one scenario of the probe, over all revisions."""

    model_config = ConfigDict(use_attribute_docstrings=True, json_schema_serialization_defaults_required=True)

    scenario: str
    result: ScenarioStatus
    """`findings` if it drew only findings that do not fail the run."""
    revisions: list[str]
    """The revisions in which it ran to its end."""
    rules: list[str]
    """The rules of the findings that it drew."""
    reason: str
    """Why it was skipped or inconclusive in some revision, or empty."""
