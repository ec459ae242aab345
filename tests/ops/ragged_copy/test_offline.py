"""The guard of the offline compiles. Nothing here starts libtpu."""

import io
import socket

import pytest
from offline import targets

HEADING = "Iface Destination Gateway\n"


@pytest.mark.parametrize(
    ("interfaces", "routes", "refused"),
    [(["lo", "eth0"], "", True), (["lo", "sit0"], "sit0 0 0\n", True), (["lo", "sit0"], "", False)],
)
def test_libtpu_needs_an_empty_network_namespace(monkeypatch, interfaces, routes, refused):
    monkeypatch.setattr(socket, "if_nameindex", lambda: list(enumerate(interfaces)))
    monkeypatch.setattr(targets, "open", lambda _: io.StringIO(HEADING + routes), raising=False)
    if refused:
        with pytest.raises(SystemExit, match="unshare -n"):
            targets.require_no_network()
    else:
        assert targets.require_no_network() is None
