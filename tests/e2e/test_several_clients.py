"""Fault outcomes when several clients share one standing proxy."""

from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest

from support.http_client import HttpClient
from support.origin import Origin

CLIENT_COUNT = 4


@pytest.fixture
def origin(tmp_path):
    with Origin(tmp_path) as running:
        yield running


def get_outcomes(report):
    return [fault.outcome for fault in report.faults]


def create_client(proxy, name, is_stateless):
    return HttpClient(proxy.url, is_stateless=is_stateless, headers={"authorization": f"Bearer token-of-{name}"})


@pytest.mark.parametrize("is_stateless", [False, True])
def test_consecutive_clients_each_get_their_own_outcome(mcp_audit, origin, is_stateless):
    proxy = mcp_audit(origin.url)
    for name, fault, attempt_count in [
        ("quitter", "status:code=503", 1),
        ("careful", "status:code=502", 2),
        ("careless", "lose-response", 2),
    ]:
        proxy.arm(fault)
        for _ in range(attempt_count):
            with create_client(proxy, name, is_stateless) as client:
                client.call()
                client.call("other")
    with create_client(proxy, "bystander", is_stateless) as client:
        client.call()
    assert get_outcomes(proxy.finish()) == ["gave-up", "recovered", "executed-twice"]


@pytest.mark.parametrize("is_stateless", [False, True])
@pytest.mark.parametrize(("should_retry", "expected"), [(False, "gave-up"), (True, "executed-twice")])
def test_concurrent_equal_calls_count_only_the_faulted_clients_retry(
    mcp_audit, origin, is_stateless, should_retry, expected
):
    proxy, barrier = mcp_audit(origin.url, faults="lose-response"), Barrier(CLIENT_COUNT, timeout=30)

    def run_client(index):
        with create_client(proxy, index, is_stateless) as client:
            barrier.wait()
            is_lost = client.call().error is not None
            barrier.wait()
            if should_retry or not is_lost:
                client.call()
            client.call("other")

    with ThreadPoolExecutor(CLIENT_COUNT) as pool:
        list(pool.map(run_client, range(CLIENT_COUNT)))
    assert get_outcomes(proxy.finish()) == [expected]
