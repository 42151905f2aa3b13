"""Checking a value against a schema that came from the traffic: offline, and with a bound on the work."""

import zlib
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any, Literal

from mcp_audit.privacy.masking import Masker
from mcp_audit.privacy.pseudonyms import PSEUDONYM, is_masked
from mcp_audit.privacy.schema_failures import may_hold_failure_tag
from mcp_audit.protocol.model import Message
from mcp_audit.rules import OK
from mcp_audit.rules.features.catalog import to_canonical_json
from mcp_audit.rules.schema.cost import MAX_KEY_PATTERN_BYTES, CostEstimator, UnboundedError
from mcp_audit.rules.schema.masked_values import record_failures
from mcp_audit.rules.schema.mismatch import find_first_mismatch, find_masked_mismatch
from mcp_audit.wire.jsonrpc import JsonObject, is_deeper_than
from mcp_audit.wire.unaudited import UnauditedReason

if TYPE_CHECKING:
    from jsonschema_rs import Validator

_MAX_SCHEMA_BYTES = 1 << 20
_MAX_COMPILED_SCHEMAS = 2000
_MAX_COMPILED_BYTES = 8 << 20
_MAX_VALIDATION_STEPS = 20_000_000  # in CostEstimator steps, for one value
_MAX_SIMPLE_SCHEMA_STEPS = 64  # per value. Such a schema costs about as much as parsing, so it is always run.
_MAX_DETAILED_ERROR_STEPS = 100_000  # an error costs far more than a step
_DEPTHS = (2, 4, 6, 8, 12, 16, 32, 64, 128)
_PATTERN_BYTES = (2 << 10, 16 << 10, 128 << 10, 1 << 20)  # compiled sizes, which bound the time for each character
_MAX_PATTERN_STEPS = 30_000_000
# Under these keywords, a pattern that passes can make the schema fail.
_NEGATING_KEYWORDS = frozenset({"not", "oneOf", "if", "maxContains"})
_UNION_KEYWORDS = frozenset({"anyOf", "oneOf"})


@lru_cache(128)
def _compile_pattern(pattern: str) -> tuple[Validator | None, int]:
    """Return a linear-time matcher and its size. Lookaround, backreferences and huge patterns have no matcher."""
    import jsonschema_rs

    for size in _PATTERN_BYTES if len(pattern) <= 4000 else ():
        options = jsonschema_rs.RegexOptions(size_limit=size, dfa_size_limit=128 << 10)
        try:
            return jsonschema_rs.validator_for({"pattern": pattern}, pattern_options=options), size
        except ValueError:
            continue
    return None, _PATTERN_BYTES[-1]


class _PatternEvaluator:
    """Evaluates the `pattern` keywords of one schema within a budget. A pattern that cannot be evaluated passes."""

    def __init__(self) -> None:
        self.reset_budget()

    def reset_budget(self) -> None:
        self._remaining_steps = _MAX_PATTERN_STEPS
        self._matchers: dict[str, tuple[Validator | None, int]] = {}
        self.has_skipped_pattern = False

    def match_pattern(self, pattern: str, text: str) -> bool:
        if pattern not in self._matchers and self._remaining_steps > 0:
            self._matchers[pattern] = _compile_pattern(pattern)
            self._remaining_steps -= 2 * self._matchers[pattern][1] + 50_000  # for compiling it
        matcher, size = self._matchers.get(pattern, (None, 0))
        total_steps = (len(text) + 4) * size // 32
        if matcher is None or total_steps > self._remaining_steps or not (text.isascii() or text.isprintable()):
            self.has_skipped_pattern = True
            return True
        self._remaining_steps -= total_steps
        return matcher.is_valid(text)

    def make_keyword_class(self) -> Any:
        match_pattern = self.match_pattern

        class Pattern:
            def __init__(self, parent: Any, value: Any, path: Any) -> None:
                self._pattern = str(value)

            def validate(self, instance: Any) -> None:
                if type(instance) is str and not match_pattern(self._pattern, instance):
                    raise ValueError(self._pattern)

        return Pattern


class _CompiledSchema:
    def __init__(self, schema: JsonObject, text: bytes) -> None:
        self.schema = schema
        # A pattern for keys is compiled with the schema, and needs far more memory than its text.
        self.size_bytes = len(text) + text.count(b"patternProperties") * MAX_KEY_PATTERN_BYTES
        self._may_recurse = b"$ref" in text
        self.cost = CostEstimator(schema)
        self.patterns = _PatternEvaluator()
        self.validator: Validator | None = None
        self.skip_reason = "is larger than the limit" if len(text) > _MAX_SCHEMA_BYTES else ""
        self._steps_by_depth: dict[int, int] = {}

    @cached_property
    def schema_id(self) -> str:
        """An ID that is equal for the schema and for its masked copy in a recording."""
        masked = Masker().mask_payload(to_canonical_json(self.schema).decode(errors="replace"))
        return str(zlib.crc32(PSEUDONYM.sub("", masked).encode()))

    def estimate_steps_per_value(self, value: Any) -> int:
        """Return the maximum step count per value. For a recursive schema it grows with the depth of `value`."""
        depth = _DEPTHS[-1]
        if self._may_recurse:
            depth = next((depth for depth in _DEPTHS if not is_deeper_than(value, depth)), depth)
        if depth not in self._steps_by_depth:
            self._steps_by_depth[depth] = self.cost.estimate_steps_per_value(depth)
        return self._steps_by_depth[depth]

    def compile_validator(self) -> Validator:
        import jsonschema_rs

        try:
            self.validator = jsonschema_rs.validator_for(
                self.schema,
                offline=True,
                validate_formats=False,
                keywords={"pattern": self.patterns.make_keyword_class()},
                pattern_options=jsonschema_rs.RegexOptions(MAX_KEY_PATTERN_BYTES, MAX_KEY_PATTERN_BYTES),
            )
        except ValueError, jsonschema_rs.ReferencingError:
            self.skip_reason = "cannot be compiled"
            raise UnboundedError(self.skip_reason) from None
        return self.validator


class _SchemaCache:
    """Compiled schemas by identity, since all sessions share one object per schema. An entry keeps its schema alive."""

    def __init__(self) -> None:
        self._entries: dict[int, _CompiledSchema] = {}
        self._size_bytes = 0

    def get(self, schema: JsonObject) -> _CompiledSchema:
        compiled = self._entries.get(id(schema))
        if compiled is None:
            compiled = self._entries[id(schema)] = _CompiledSchema(schema, to_canonical_json(schema))
            self._size_bytes += compiled.size_bytes
            while len(self._entries) > 1 and (
                len(self._entries) > _MAX_COMPILED_SCHEMAS or self._size_bytes > _MAX_COMPILED_BYTES
            ):
                self._size_bytes -= self._entries.pop(next(iter(self._entries))).size_bytes
        return compiled


def validate_against_schema(
    value: Any, schema: JsonObject, message: Message, root: str, *, is_required: bool = True
) -> Literal[True] | str | None:
    """Validate `value`, named `root` in `message`. Return OK, a description of the mismatch, or None if undecidable.

    Unless `is_required` is False, an unsupported schema counts as unaudited traffic.
    """
    context = message.exchange.context
    compiled = context.state(_SchemaCache).get(schema)
    try:
        if compiled.skip_reason:
            raise UnboundedError(compiled.skip_reason)
        steps, text = compiled.estimate_steps_per_value(value), message.raw  # JSON that contains `value`
        total_steps = steps * len(text)
        if total_steps > _MAX_DETAILED_ERROR_STEPS:  # estimate the value count more precisely
            text = to_canonical_json(value)
            total_steps = steps * (text.count(b",") + text.count(b"[") + text.count(b"{") + len(text) // 32 + 1)
        if total_steps > _MAX_VALIDATION_STEPS and steps > _MAX_SIMPLE_SCHEMA_STEPS:
            raise UnboundedError("is too complex to check in bounded time")
        validator = compiled.validator or compiled.compile_validator()
    except UnboundedError as error:
        if is_required:
            context.unaudited[UnauditedReason.SCHEMA_UNSUPPORTED] += 1
            context.add_note(f"A value was not checked against a schema that {error}.")
        return None
    compiled.patterns.reset_budget()
    try:
        if validator.is_valid(value):
            mismatch = find_masked_mismatch(value, compiled.schema_id) if may_hold_failure_tag(text) else None
            return mismatch.describe(root) if mismatch else OK
    except ValueError:  # a lone surrogate
        return None
    if compiled.patterns.has_skipped_pattern and not _NEGATING_KEYWORDS.isdisjoint(compiled.cost.keywords):
        return None
    is_small = total_steps <= _MAX_DETAILED_ERROR_STEPS
    if not is_small and not _UNION_KEYWORDS.isdisjoint(
        compiled.cost.keywords
    ):  # a union collects every error of every branch
        if is_masked(value) and not find_masked_mismatch(value, compiled.schema_id):
            return None
        record_failures(value, (), compiled.schema_id, message.exchange)
        return f"{root} does not match, and is too large to say where"
    compiled.patterns.reset_budget()
    mismatch = find_first_mismatch(
        validator, value, message.exchange, should_collect_all=is_small, schema_id=compiled.schema_id
    )
    return mismatch.describe(root) if mismatch else None
