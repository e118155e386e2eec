import json
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from autotune.config.run_config import NotifyConfig
from autotune.run.notify import Notification, notify

EVENT = Notification("rollback", "runs/a", 7, "Reward fell; $(rolled) `back`.")
NAMED = f"runs/a: {EVENT.text}"
AS_JSON = {"event": "rollback", "run": "runs/a", "step": 7, "text": NAMED, "content": NAMED}
AS_JSON["allowed_mentions"] = {"parse": []}


@pytest.fixture
def server():
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            httpd.bodies.append(json.loads(self.rfile.read(int(self.headers["content-length"]))))
            if self.path == "/slow":
                over.wait(5)
            self.send_response(500 if "secret" in self.path else 204)
            self.end_headers()

    over, httpd = threading.Event(), HTTPServer(("127.0.0.1", 0), Handler)
    httpd.bodies, httpd.url = [], f"http://127.0.0.1:{httpd.server_port}"
    threading.Thread(target=httpd.serve_forever, args=(0.01,)).start()
    yield httpd
    over.set()
    httpd.shutdown()
    httpd.server_close()


def test_the_command_and_the_webhook_both_get_the_event(server, tmp_path):
    config = NotifyConfig(command=("tee", str(tmp_path / "event")), webhook=server.url)
    assert notify(config, EVENT) == []
    assert [json.loads((tmp_path / "event").read_text())] == server.bodies == [AS_JSON]


def test_a_long_error_fits_discord_and_pings_nobody_on_slack(server, tmp_path):
    error = "<!channel> <http://a.test|b> & " * 500
    config = NotifyConfig(command=("tee", str(tmp_path / "event")), webhook=server.url)
    notify(config, Notification("end", "a", 1, error))
    (body,) = server.bodies
    assert body["content"] == f"a: {error}"[:2000]
    assert body["text"].startswith("a: &lt;!channel&gt; &lt;http://a.test|b&gt; &amp; ")
    assert json.loads((tmp_path / "event").read_text())["text"] == f"a: {error}"


@pytest.mark.parametrize(
    ("command", "why"),
    [
        (("no-such-program",), "No such file"),
        (("false",), "status 1"),
        ((sys.executable, "-c", "import time; time.sleep(60)"), "over 0.5 s"),
    ],
)
def test_a_command_that_fails_is_only_reported(command, why):
    (failure,) = notify(NotifyConfig(command=command, timeout_s=0.5), EVENT)
    assert why in failure


def test_a_webhook_that_fails_is_reported_without_its_address(server):
    assert notify(NotifyConfig(webhook=f"{server.url}/secret"), EVENT) == [
        "the notification webhook failed: it answered 500"
    ]
    assert notify(NotifyConfig(webhook=f"{server.url}/slow", timeout_s=0.3), EVENT)
    assert notify(NotifyConfig(webhook="not an address"), EVENT)
