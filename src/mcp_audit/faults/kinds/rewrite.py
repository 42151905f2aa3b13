import json
from collections.abc import Iterator
from typing import Self

from pydantic import Field, model_validator

from mcp_audit.faults import json_text
from mcp_audit.faults.context import FaultContext
from mcp_audit.faults.fault import Fault
from mcp_audit.faults.steps import MessageChunk, Step
from mcp_audit.observations.types import Effect


class Rewrite(Fault):
    """Set or remove one field of the next server message that contains the field's parent."""

    kind = "rewrite"
    point = "first-message"

    path: str = Field(min_length=1, description="The field, such as result.content.0.text.")
    value: str | None = Field(None, description="Its new value: JSON, or else a string.")
    remove: bool = Field(False, description="Remove the field.")

    @model_validator(mode="after")
    def _validate_operation(self) -> Self:
        if self.remove == ("value" in self.model_fields_set):
            raise ValueError("give either value= or remove")
        return self

    def get_effect(self) -> Effect:
        return "alters"

    def transform_message(self, context: FaultContext, chunk: MessageChunk) -> Iterator[Step]:
        data = None if chunk.message is None else json_text.edit_field(chunk.data, self.path, self._encode_value())
        if data is not None:
            context.is_done = True
            yield context.record_firing()
            chunk = chunk.replace_data(data)
        yield chunk

    def _encode_value(self) -> bytes | None:
        if self.value is None:
            return None
        text = self.value if json_text.is_json(self.value) else json.dumps(self.value)
        return json_text.remove_line_breaks(json_text.encode_text(text))
