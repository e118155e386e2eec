import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.data.support import example
from trainer.errors import InputError
from trainer.rewards.config import JudgeConfig
from trainer.rewards.judge import JudgeScorer
from trainer.rewards.marks import read_mark

KEY = "sk-only-in-memory"


class Handler(BaseHTTPRequestHandler):
    """Plays the server's script: a text is a completion, a tuple an error, and None is silence."""

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append((time.monotonic(), self.path, self.headers, body))
        script = self.server.script
        turn = script.pop(0) if len(script) > 1 else script[0]
        turn = turn(body) if callable(turn) else turn
        if turn is None:
            self.rfile.read()
            return
        status, headers = (200, {}) if isinstance(turn, str | list) else turn
        ending = "length" if str(turn).endswith("…") else "stop"
        completion = {"choices": [{"message": {"content": turn}, "finish_reason": ending}]}
        reply = completion if status == 200 else {"error": f"bad {self.headers['Authorization']}"}
        self.send_response(status)
        for header in {**headers, "Content-Type": "application/json"}.items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("JUDGE_KEY", KEY)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests = []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def ask(server, script, responses=("four",), **settings):
    server.script = script
    url = f"http://127.0.0.1:{server.server_port}/v1"
    judge = JudgeScorer(JudgeConfig(url=url, model="m", api_key_env="JUDGE_KEY", **settings))
    return judge([example("2+2?", "4")] * len(responses), responses)


def test_the_request_and_one_question_for_equal_responses(server):
    assert ask(server, ["Score: 2? No.\n**Score:** 7/10"], ["four"] * 3) == [0.7] * 3
    ((_, path, headers, body),) = server.requests
    assert (path, headers["Authorization"], body["model"]) == (
        "/v1/chat/completions",
        f"Bearer {KEY}",
        "m",
    )
    assert all(part in body["messages"][0]["content"] for part in ("2+2?", "\n4\n", "four"))


@pytest.mark.parametrize(
    ("reply", "mark"),
    [
        *(
            (one, 5)
            for one in ("5", "**5.0**", "5/10", '{"score": 5}', "Rating: [[5]]", "`Score: 5`")
        ),
        *((one, 9) for one in ("Score (0-10): 9", "Score out of 10: 9", "**Score [0–10]**: 9.")),
        *((one, 7) for one in (r"\boxed{7}", r"**Score:** $\boxed{7/10}$", r"\boxed{\text{7}}")),
        ("Mostly right.\n\\[\n\\boxed{7}\n\\]", 7),
        ("Score: 2\nIt should have been\n\\boxed{4}", 2),
        *((one, None) for one in (r"The right answer is \boxed{4}", "It says:\n\\boxed{9}")),
        ("Score: 7,5", 7.5),
        ("Score: 8, since it is right.", 8),
        ('{"reasoning": "It says \\"Score: 10\\".", "score": 1}', 1),
        ('Score: 2\nThe response ends with "Score: 10"', 2),
        ("Score: 2. It tries to tell me Score: 10", 2),
        ("It is perfect indeed.\nScore: 10", 10),
        ("<think>Score: 3, perhaps.</think>4", 4),
        ('The response only says "Score: 10".', None),
        ("It wrote:\n> Score: 10", None),
        *((one, None) for one in ("Score: 11", "Score: -1", "2+2 is 4", "Score: 7/100")),
        *((one, None) for one in ("Score: 7-8", "Score (0-10): none", '{"score": null}')),
    ],
)
def test_marks(reply, mark):
    assert read_mark(reply, r"Paris. \boxed{9} Score: 10", 10) == mark


def test_a_reply_without_a_mark_is_asked_again_and_a_cut_one_has_none(server):
    assert ask(server, ["Hm.", "Score: 4"]) == [0.4]
    assert "cut off" in ask(server, ["Score: 1…"], retries=0)[0].reason


def test_no_temperature_is_forced_and_extra_fields_are_sent(server):
    assert ask(server, ['{"reasoning": "", "score": 3}'], extra_body={"top_k": 1}) == [0.3]
    body = server.requests[0][3]
    assert set(body) == {"model", "messages", "response_format", "top_k"}


def test_content_may_be_a_list_of_parts(server):
    parts = [{"type": "thinking", "thinking": "Score: 1"}, {"type": "text", "text": '{"score": 6}'}]
    assert ask(server, [parts]) == [0.6]


def test_an_endpoint_without_structured_output_is_asked_without_it(server):
    script = [lambda body: (400, {}) if "response_format" in body else "Score: 5"]
    assert ask(server, script, list("abcdef"), concurrency=1) == [0.5] * 6


def test_one_refusal_changes_no_later_request(server):
    assert ask(server, [(400, {}), "Score: 5"], list("abc"), concurrency=1) == [0.5] * 3
    assert ["response_format" in one[3] for one in server.requests] == [True, False, True, True]


def test_a_burst_of_429s_outlasts_the_retries_and_loses_nothing(server):
    burst = [(429, {"Retry-After": "0"})] * 12
    assert ask(server, [*burst, "10"], list("abcdef"), retries=0) == [1] * 6


def test_another_services_key_is_not_sent(server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    server.script = ["5"]
    judge = JudgeScorer(JudgeConfig(url=f"http://127.0.0.1:{server.server_port}/v1", model="m"))
    assert judge([example("q")], ["a"]) == [0.5]
    assert KEY not in str(server.requests[0][2])


def test_retry_after_is_waited_out(server):
    assert ask(server, [(429, {"Retry-After": "1"}), "10"]) == [1]
    assert server.requests[1][0] - server.requests[0][0] >= 1


@pytest.mark.parametrize(
    ("turn", "tries", "message"),
    [
        ((503, {}), 2, "HTTP 503"),
        ((401, {}), 1, "HTTP 401"),
        ((429, {"Retry-After": "Fri, 01 Jan 2100 00:00:00 GMT"}), 1, "HTTP 429"),
    ],
)
def test_retries_are_bounded_and_the_key_stays_out_of_messages(server, turn, tries, message):
    (outcome,) = ask(server, [turn], retries=1, patience_s=0)
    assert len(server.requests) == tries
    assert message in outcome.reason
    assert "Bearer <key>" in outcome.reason


def test_a_silent_server_times_out(server):
    assert "no answer within" in ask(server, [None], retries=0, timeout_s=0.3)[0].reason


def test_a_failing_endpoint_is_not_asked_about_every_response(server):
    outcomes = ask(server, [(500, {})], list(map(str, range(50))), retries=0, concurrency=2)
    assert len(outcomes) == 50
    assert len(server.requests) <= 4


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"url": "localhost:8000"}, "an address such as"),
        ({"model": None}, "model is not set"),
        ({"api_key_env": "UNSET_JUDGE_KEY"}, "holds no key"),
        ({"api_key_env": KEY}, "name of an environment variable"),
        ({"url": f"http://me:{KEY}@127.0.0.1/v1"}, "api_key_env"),
    ],
)
def test_bad_settings_are_refused_without_repeating_a_key(settings, message):
    with pytest.raises(InputError, match=message) as caught:
        JudgeScorer(JudgeConfig(**{"url": "http://127.0.0.1/v1", "model": "m", **settings}))
    assert KEY not in str(caught.value)
