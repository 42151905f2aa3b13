import pytest
from hypothesis import given
from hypothesis import strategies as st

from mcp_audit.errors import UserError
from mcp_audit.faults.registry import FAULT_KINDS, get_fault_keys, parse_fault


@pytest.mark.parametrize(
    ("spec", "values"),
    [
        ("cut", {"how": "abort", "after": None, "times": 1}),
        (" cut: after = 2 , how=reset, ", {"after": 2, "how": "reset"}),
        ("cut:after=1.5s,times=all", {"after": 1.5, "times": "all"}),
        ("delay:after=1,for=800ms", {"after": 1, "duration": 0.8}),
        ('inject:message={"a":[1,2],"b":"x,}"},nth=2', {"message": '{"a":[1,2],"b":"x,}"}', "nth": 2}),
        ({"kind": "status", "code": 429, "retry-after": "2s"}, {"code": 429, "retry_after": 2.0}),
        ({"kind": "rewrite", "path": "id", "value": "7"}, {"value": '"7"'}),
        ({"kind": "strip", "ids": True}, {"ids": True}),
        ("strip:ids", {"ids": True}),
        ("rewrite:path=a,remove", {"remove": True}),
        ('cut:tool="a,b",nth=2', {"tool": "a,b", "nth": 2}),
        ('rewrite:path="a,b",value="7"', {"path": "a,b", "value": '"7"'}),
        ('inject:message="a,b"', {"message": '"a,b"'}),
    ],
)
def test_valid_spec_or_table_is_parsed(spec, values):
    fault = parse_fault(spec)[1]
    assert {name: getattr(fault, name) for name in values} == values


@pytest.mark.parametrize(
    ("spec", "expected_message"),
    [
        ("expire_session", "did you mean 'expire-session'?"),
        ("cut:afte=2", "did you mean 'after'?"),
        ("cut:how=rest", "did you mean 'reset'?"),
        ("cut:method=tool/call", "did you mean 'tools/call'?"),
        ("cut:after=1.5", "a time with its unit"),
        ("cut:after=1,after=2", "given twice"),
        ("cut:after=1,at=before-response", "either after= or at="),
        ("delay", "for= is required"),
        ("delay:for=2h", "a time with its unit"),
        ("status:code=99", "greater than or equal to 200"),
        ({"after": 2}, "needs a kind"),
        ("cut:tool", "tool requires a value"),
        ("cut:nth", "nth requires a value"),
        ("inject:message", "message requires a value"),
        ("rewrite:path=a,value", "value requires a value"),
        ('cut:tool="a"b', "not a valid JSON string"),
    ],
)
def test_invalid_spec_error_names_cause(spec, expected_message):
    with pytest.raises(UserError) as error:
        parse_fault(spec)
    assert expected_message in str(error.value)


@given(st.text() | st.text(' a,:="{}[]\\\n'))
def test_string_in_table_round_trips_through_spec(tool):
    spec, fault = parse_fault({"kind": "cut", "nth": 2, "tool": tool})
    assert (fault.tool, fault.nth) == (tool, 2)
    assert parse_fault({"kind": "cut", "tool": tool, "nth": 2})[1] == parse_fault(spec)[1] == fault


KEYS = sorted({key for kind in FAULT_KINDS.values() for key in get_fault_keys(kind)})


@given(st.sampled_from(list(FAULT_KINDS)), st.lists(st.tuples(st.sampled_from(KEYS), st.text(max_size=8)), max_size=3))
def test_arbitrary_spec_is_parsed_or_raises_user_error(kind, pairs):
    try:
        assert parse_fault(f"{kind}:{','.join(map('='.join, pairs))}")[1].kind == kind
    except UserError as error:
        assert str(error).startswith(f"fault {kind}")
