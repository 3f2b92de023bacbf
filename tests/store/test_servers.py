"""Stores behind a web server that stumbles, and behind an FTP server that wants a password."""

import functools
import http.server
import pickle
import threading
import traceback

import numpy as np
import pytest
import zarr
from support import planted

import slabwise as sw
from slabwise.store import foreign, location
from slabwise.store.tensor import source_of

X = planted((6, 7, 8), 2)
pytestmark = pytest.mark.slow


@pytest.fixture
def web(tmp_path, monkeypatch):
    """Serves ``tmp_path``. Gives its host, and a list of statuses for the next chunks asked for."""
    statuses = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def do_GET(self):
            if "/c/" in self.path and statuses:
                self.send_error(statuses.pop(0))
            else:
                super().do_GET()

        def log_message(self, *_):
            pass

    for module in (location, foreign):
        monkeypatch.setattr(module, "RETRY_PAUSES", (0, 0))
    handler = functools.partial(Handler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"127.0.0.1:{server.server_port}", statuses
        server.shutdown()


@pytest.mark.parametrize("write", [sw.save_tensor, lambda x, path: zarr.create_array(path, data=x)])
def test_a_busy_server_is_asked_again_and_no_error_shows_the_password(web, tmp_path, write):
    host, statuses = web
    write(X, tmp_path / "x")
    url = f"http://ann:sesame@{host}/x"
    statuses += [503, 429]
    assert sw.inner(url, X) == pytest.approx(np.sum(X * X))
    assert not statuses
    statuses += [503] * 3
    with pytest.raises(sw.StoreError, match="503") as caught:
        sw.inner(url, X)
    assert "sesame" not in "".join(traceback.format_exception(caught.value))


@pytest.fixture
def ftp(tmp_path):
    from pyftpdlib import authorizers, handlers, ioloop, servers

    users, stop = authorizers.DummyAuthorizer(), threading.Event()
    users.add_user("ann", "sesame", str(tmp_path), perm="elradfmw")
    handler = type("Handler", (handlers.FTPHandler,), {"authorizer": users, "tcp_no_delay": True})
    server = servers.FTPServer(("127.0.0.1", 0), handler, ioloop.IOLoop())

    def serve():
        while not stop.is_set():
            server.serve_forever(0.01, blocking=False)
        server.close_all()

    (thread := threading.Thread(target=serve)).start()
    yield f"ftp://ann:sesame@127.0.0.1:{server.address[1]}"
    stop.set()
    thread.join()


def test_ftp_gets_its_folders_made_and_keeps_its_password(ftp, tmp_path, command_line):
    tensor = sw.save_tensor(X, f"{ftp}/new/x")
    np.testing.assert_array_equal(sw.open_tensor(tensor.path).to_numpy(), X)
    assert sorted(path.name for path in (tmp_path / "new/x").iterdir()) == ["data", "zarr.json"]
    assert source_of(tensor).private
    assert b"sesame" not in pickle.dumps(tensor) + f"{tensor!r} {tensor._repr_html_()}".encode()
    with pytest.raises(sw.InputError, match=r"ann:\*\*\*@.*already exists"):
        sw.save_tensor(X, tensor.path)
    for line in ("info {} --json", "cp {} --rank 1 --json --out model --checkpoint {}-saved"):
        status, *printed = command_line(line.format(tensor.path, tensor.path))
        assert (status, "sesame" in "".join(printed)) == (0, False)
    assert not any(b"sesame" in file.read_bytes() for file in tmp_path.rglob("*.json"))
