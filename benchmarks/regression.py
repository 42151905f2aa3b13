"""Times `diff`, `replay` and `mock` at one and ten times the size: `scripts/uv run benchmarks/regression.py`."""

from pathlib import Path
from tempfile import TemporaryDirectory

import services
from load import Load
from services import MCP_AUDIT, measure_command

SESSION_COUNTS = (10, 100)  # of 100 calls each

if __name__ == "__main__":
    costs = {"`diff`": [], "`replay`": [], "`mock`, serving that replay": []}
    with services.start_origin() as origin, TemporaryDirectory() as directory:
        for session_count in SESSION_COUNTS:
            path = Path(directory, f"{session_count}.jsonl")
            with services.start_proxy(origin, "--record", str(path)) as proxy:
                Load(session_count).run(proxy.url)
            replay = MCP_AUDIT, "replay", path, "--call=tool_0"
            with services.start_mock(path) as mock:
                measure_command(*replay, mock.url)
                mock_seconds = mock.wait_until_idle()
            seconds = (
                measure_command(MCP_AUDIT, "diff", path, path)[0],
                measure_command(*replay, origin.url)[0],
                mock_seconds,
            )
            for values, value in zip(costs.values(), seconds, strict=True):
                values.append(value)
    print("| CPU seconds, with start-up | 1,000 calls | 10,000 calls |\n|---|---|---|")
    for name, (small, large) in costs.items():
        print(f"| {name} | {small:.1f} | {large:.1f} |")
