"""Aggregates violations into findings: suppression, grouping, counting, masking and withdrawal."""

from collections import Counter, deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

from mcp_audit.audit.evidence import Evidence, build_excerpts, find_exchange_secrets
from mcp_audit.config.severity import SEVERITIES, Severity
from mcp_audit.observations.types import CLIENT, SERVER, Party
from mcp_audit.privacy.masking import Masker
from mcp_audit.protocol.model import Exchange, Subject
from mcp_audit.rules.quoting import shorten_quotes, truncate_text
from mcp_audit.rules.rule import Rule, Violation
from mcp_audit.rules.spec_links import make_spec_url, resolve_spec_url

MAX_EXAMPLES = 3
_MAX_FINDINGS = 2000  # past this, violations are grouped by rule and party alone
_MAX_FINDINGS_PER_RULE = 50
_MAX_MESSAGE_CHARS = 600
_MAX_PROVISIONAL_VIOLATIONS = 10_000  # past this, the oldest can no longer be withdrawn
_MAX_PROVISIONAL_BYTES = 16 << 20  # of the requests that those violations keep in memory

type _FindingKey = tuple[str, Party, Severity, str, str]


@dataclass(frozen=True, slots=True, eq=False)
class Example:
    """The masked details of one violation."""

    t: float
    message: str
    revision: str | None
    spec: str
    evidence: list[Evidence]
    fix: str = ""  # empty: the fix of the rule


@dataclass(slots=True, eq=False)
class Finding:
    """Violations of one rule by one party on one server. All text fields are masked."""

    rule: Rule
    severity: Severity
    party: Party
    server: str
    group: str
    last_at: float
    count: int = 0
    examples: list[Example] = field(default_factory=list)  # the first few, and any that may replace a withdrawn one
    final_count: int = 0  # violations that cannot be withdrawn

    @property
    def message(self) -> str:
        return self.examples[0].message

    @property
    def revision(self) -> str | None:
        return self.examples[0].revision

    @property
    def spec(self) -> str:
        return self.examples[0].spec

    @property
    def fix(self) -> str:
        return self.examples[0].fix or self.rule.fix

    @property
    def first_at(self) -> float:
        return self.examples[0].t

    @property
    def evidence(self) -> list[Evidence]:
        return merge_evidence(self.examples[:MAX_EXAMPLES])


@dataclass(slots=True, eq=False)
class _ProvisionalViolation:
    should_withdraw: Callable[[], bool]
    key: _FindingKey
    example: Example | None
    exchange: Exchange
    size_bytes: int


class FindingAggregator:
    def __init__(self, masker: Masker, severities: Mapping[str, Severity], ignore: frozenset[str]) -> None:
        self._masker = masker
        self._severities = severities
        self._ignore = ignore
        self._findings: dict[_FindingKey, Finding] = {}
        self._counts_by_rule: dict[str, int] = {}
        self._provisional: deque[_ProvisionalViolation] = deque()
        self._provisional_bytes = 0
        self._provisional_counts: Counter[tuple[str, int]] = Counter()  # by rule ID and exchange ID
        # Each listener is called for every violation that counts; the finding is new if its count is 1.
        self.listeners: list[Callable[[Finding, Subject], None]] = []
        # Each listener is called for every withdrawn violation; the finding is removed if its count is 0.
        self.withdrawal_listeners: list[Callable[[Finding, Exchange], None]] = []

    def get_active_findings(self) -> list[Finding]:
        """Return the active findings, most severe first."""
        findings = self._findings.values()
        causes = {(finding.rule.id, finding.server) for finding in findings}
        active = [finding for finding in findings if (finding.rule.withdrawn_by, finding.server) not in causes]
        return sorted(active, key=lambda finding: (SEVERITIES.index(finding.severity), finding.first_at))

    def add_violation(self, rule: Rule, violation: Violation, subject: Subject, now: float) -> bool:
        """Count a violation. Return False if it is suppressed."""
        exchange = subject.exchange
        party: Party = violation.party or rule.party or getattr(subject, "sender", SERVER)
        has_other_cause = not rule.unless.isdisjoint(exchange.violated_rule_ids)
        exchange.violated_rule_ids |= {rule.id}
        if has_other_cause or rule.id in self._ignore or _is_suppressed(rule, party, subject):
            return False
        revision = getattr(subject, "revision", exchange.revision)
        severity = self._severities.get(rule.id) or violation.severity or rule.severities.get(revision or "")
        severity = severity or rule.severity
        key = rule.id, party, severity, exchange.server.url, violation.group[:200]
        if key not in self._findings and (
            len(self._findings) >= _MAX_FINDINGS or self._counts_by_rule.get(rule.id, 0) >= _MAX_FINDINGS_PER_RULE
        ):
            key = rule.id, party, severity, "(others)", ""
        finding, example = self._findings.get(key), None
        if finding is None or finding.final_count < MAX_EXAMPLES:
            secrets = find_exchange_secrets(subject)
            if finding is None:
                server, group = (self._mask_text(text, secrets) for text in (key[3], key[4] and violation.group))
                finding = Finding(rule, severity, party, server, group, now)
            evidence = [
                excerpt
                for item in (*violation.evidence, subject)
                if item
                for excerpt in build_excerpts(item, self._masker, secrets)
            ]
            spec = resolve_spec_url(make_spec_url(violation.spec) or rule.spec, revision)
            message = self._mask_text(violation.message, secrets)
            fix = violation.fix and self._mask_text(violation.fix, secrets)
            example = Example(now, message, revision, spec, sorted(evidence, key=lambda excerpt: excerpt.t), fix)
            finding.examples.append(example)
            if key not in self._findings:
                self._findings[key] = finding
                self._counts_by_rule[rule.id] = self._counts_by_rule.get(rule.id, 0) + 1
        finding.count += 1
        finding.last_at = now
        if violation.withdraw_if is None:
            finding.final_count += 1
        else:
            size_bytes = len(exchange.request.body or b"")
            self._add_provisional(_ProvisionalViolation(violation.withdraw_if, key, example, exchange, size_bytes))
        for listener in self.listeners:
            listener(finding, subject)
        return True

    def withdraw_violations(self) -> None:
        """Remove each violation whose `withdraw_if` now returns True."""
        for violation in [violation for violation in self._provisional if violation.should_withdraw()]:
            self._provisional.remove(violation)
            self._release_provisional(violation)
            finding = self._findings[violation.key]
            finding.count -= 1
            violation.exchange.violated_rule_ids -= {finding.rule.id}
            if not finding.count:
                del self._findings[violation.key]
                self._counts_by_rule[finding.rule.id] -= 1
            elif violation.example is not None:
                finding.examples.remove(violation.example)
            for listener in self.withdrawal_listeners:
                listener(finding, violation.exchange)

    def is_provisional(self, rule_id: str, exchange_id: int) -> bool:
        """Return whether a violation of `rule_id` by the exchange `exchange_id` can still be withdrawn."""
        return (rule_id, exchange_id) in self._provisional_counts

    def _release_provisional(self, violation: _ProvisionalViolation) -> None:
        self._provisional_bytes -= violation.size_bytes
        key = violation.key[0], violation.exchange.id
        self._provisional_counts[key] -= 1
        if not self._provisional_counts[key]:
            del self._provisional_counts[key]

    def _add_provisional(self, violation: _ProvisionalViolation) -> None:
        self._provisional.append(violation)
        self._provisional_bytes += violation.size_bytes
        self._provisional_counts[violation.key[0], violation.exchange.id] += 1
        while len(self._provisional) > _MAX_PROVISIONAL_VIOLATIONS or (
            self._provisional_bytes > _MAX_PROVISIONAL_BYTES and len(self._provisional) > 1
        ):
            oldest = self._provisional.popleft()
            self._release_provisional(oldest)
            self._findings[oldest.key].final_count += 1

    def _mask_text(self, text: str, secrets: list[str]) -> str:
        return truncate_text(shorten_quotes(self._masker.mask_text(text, secrets)), _MAX_MESSAGE_CHARS)


def merge_evidence(examples: Iterable[Example]) -> list[Evidence]:
    """Return the excerpts of `examples` in order, without duplicates."""
    return list(dict.fromkeys(excerpt for example in examples for excerpt in example.evidence))


def _is_suppressed(rule: Rule, party: Party, subject: Subject) -> bool:
    """Return whether a probe or an injected fault caused the violation, or `rule` needs timestamps that are missing."""
    exchange = subject.exchange
    if rule.timed and not exchange.session.is_timed:
        return True
    if party == CLIENT:
        return exchange.request.intent is not None or (exchange.session.is_altered and not rule.despite_faults)
    return exchange.is_altered
