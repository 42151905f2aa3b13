"""`stdio-server-crashed` on real processes. StdioClient also compares the live report with the recording's."""

import os
import signal

import pytest

from support.stdio_process import StdioClient


@pytest.mark.parametrize("status", [0, 3])
def test_server_exit_during_call_is_reported(tmp_path, status):
    with StdioClient(tmp_path) as client:
        client.initialize().call(exit=status)
        assert client.wait() == status
        assert client.get_finding_rule_ids() == ["stdio-server-crashed"]
        assert client.read_final_report()["verdict"]["status"] == "failed"


@pytest.mark.parametrize(
    "fault", ["cut:tool=work", "cut:tool=work,how=end", "lose-response:tool=work", "stall:tool=work,for=100ms"]
)
def test_server_killed_by_fault_is_not_reported(tmp_path, fault):
    with StdioClient(tmp_path, "--fault", fault) as client:
        client.initialize().call(steps=1)
        client.wait()
        assert client.get_finding_rule_ids() == []


def test_server_killed_by_client_is_not_reported(tmp_path):
    with StdioClient(tmp_path) as client:
        server_pid = client.initialize().get_server_pid()
        os.kill(server_pid, signal.SIGSTOP)
        client.call()
        client.expect("auditing this server")
        client.process.send_signal(signal.SIGKILL)
        client.wait()
        assert client.get_finding_rule_ids() == []


def test_fault_that_kills_server_before_its_response_is_not_reported(tmp_path):
    with StdioClient(tmp_path, "--fault", "cut:tool=work,after=1") as client:
        client.initialize().call(steps=1_000_000)
        assert client.wait() == -signal.SIGKILL
        assert client.get_finding_rule_ids() == []
