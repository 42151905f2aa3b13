"""An incompatible mitmproxy is an error at start-up, never a silent gap in the audit."""

import pytest
from mitmproxy.proxy.layers.http import HttpStream

from mcp_audit.errors import UserError
from mcp_audit.transports.mitm import compat


def test_missing_internal_name_is_reported(monkeypatch):
    compat.check_mitmproxy()
    monkeypatch.delattr(HttpStream, "start_request_stream")
    with pytest.raises(UserError, match=r"HttpStream\.start_request_stream does not exist.*mitmproxy==12\.3"):
        compat.check_mitmproxy()


@pytest.mark.parametrize("version", ["12.4.0", "12.30.1", "13.0.0"])
def test_untested_minor_version_is_rejected(monkeypatch, version):
    monkeypatch.setattr(compat, "version", lambda _: version)
    with pytest.raises(UserError, match=f"mitmproxy {version} cannot be used"):
        compat.check_mitmproxy()
