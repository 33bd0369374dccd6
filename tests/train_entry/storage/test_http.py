"""A data file on a plain web server."""

import functools
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from train_entry import InputError
from train_entry.data.files import data_files
from train_entry.data.text import read_lines
from train_entry.storage import Location


class Handler(SimpleHTTPRequestHandler):
    def send_head(self):
        return self.send_error(self.server.statuses.pop()) if self.server.statuses else super().send_head()


@pytest.fixture
def server(tmp_path):
    (tmp_path / "lines.txt").write_text("one\ntwo\n")
    with ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=tmp_path)) as server:
        server.statuses, server.root = [], Location(f"http://127.0.0.1:{server.server_port}")
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server
        server.shutdown()


def test_a_busy_server_is_not_taken_for_a_missing_file(server):
    server.statuses = [503, 503]
    [file] = data_files(server.root / "lines.txt")
    assert list(read_lines(file)) == ["one", "two"] and not server.statuses


def test_a_missing_file_and_a_refusal_are_told_apart(server):
    with pytest.raises(InputError, match="does not exist"):
        data_files(server.root / "absent.txt")
    server.statuses = [403, 403]
    with pytest.raises(InputError, match="Check the store's credentials"):
        data_files(server.root / "lines.txt")
