import time

from mcp_audit.util.clock import get_time


def test_wall_clock_step_does_not_move_observation_time(monkeypatch):
    before, get_wall_time = get_time(), time.time
    monkeypatch.setattr(time, "time", lambda: get_wall_time() - 86_400)
    assert 0 <= get_time() - before < 3600
