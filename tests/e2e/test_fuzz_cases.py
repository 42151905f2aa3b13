"""The fuzzer's seed inputs and regression inputs."""

import runpy

import pytest

from support.processes import ROOT

TARGETS = runpy.run_path(str(ROOT / "fuzz" / "targets.py"))["TARGETS"]
CASES = sorted((ROOT / "fuzz" / "cases").glob("*/*"))


def test_every_target_has_cases():
    assert {case.parent.name for case in CASES} == set(TARGETS)


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case.parent.name}/{case.name}")
def test_case_satisfies_target_invariants(case):
    TARGETS[case.parent.name](case.read_bytes())
