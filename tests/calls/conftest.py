import json

import pytest
from click.testing import CliRunner

from mcp_audit.cli.main import main
from mcp_audit.history import call_detail, index_builder


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("MCP_AUDIT_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("MCP_AUDIT_KEY", "key")
    monkeypatch.chdir(tmp_path)
    for module in (index_builder, call_detail):
        monkeypatch.setattr(module, "tune_gc", lambda: None)
    return tmp_path / "cache" / "calls"


@pytest.fixture
def run_command():
    def run(*arguments, exit_code=0):
        result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == exit_code, result.output
        return result

    return run


@pytest.fixture
def query_json(run_command):
    return lambda *arguments: json.loads(run_command(*arguments, "--format", "json").stdout)
