"""Tells someone about a run that was left alone. A failure here never harms the run."""

import html
import json
import logging
import subprocess
import threading
from dataclasses import asdict, dataclass
from typing import Literal

from autotune.config.run_config import NotifyConfig
from autotune.process.redaction import hide

_log = logging.getLogger(__name__)
_DISCORD_CHARACTERS = 2000
Event = Literal["rollback", "stop", "end", "alarm"]


@dataclass(frozen=True)
class Notification:
    event: Event
    run: str
    """The run's folder, or the log that is followed."""
    step: int
    text: str

    def body(self, *, escaped: bool) -> bytes:
        """Slack shows `text` and Discord `content`. A quoted error must ping nobody in either.

        Slack reads `&`, `<` and `>` as markup for links and mentions, unless they are `escaped`.
        """
        text = hide(f"{self.run}: {self.text}")
        chat = {
            "text": html.escape(text, quote=False) if escaped else text,
            "content": text[:_DISCORD_CHARACTERS],
            "allowed_mentions": {"parse": []},
        }
        return json.dumps(hide(asdict(self)) | chat).encode()


def notify(config: NotifyConfig, event: Notification) -> list[str]:
    """Send `event` to the command and the webhook, and return what went wrong."""
    failures = []
    for name, send in (("command", _run), ("webhook", _post)):
        try:
            if getattr(config, name):
                send(config, event.body(escaped=name == "webhook"))
        except Exception as error:
            failures.append(hide(f"the notification {name} failed: {error}"))
            _log.warning(failures[-1])
    return failures


def _run(config: NotifyConfig, body: bytes) -> None:
    try:
        status = subprocess.run(
            config.command or (),
            input=body,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            timeout=config.timeout_s,
            start_new_session=True,
        ).returncode
    except subprocess.TimeoutExpired:  # Its own message quotes the command, which is secret.
        raise TimeoutError(f"it took over {config.timeout_s:g} s") from None
    if status:
        raise RuntimeError(f"it exited with status {status}")


def _post(config: NotifyConfig, body: bytes) -> None:
    import httpx

    outcome: list[str | None] = []

    def send() -> None:
        # The address often holds a secret, and httpx's own messages quote it.
        try:
            headers = {"content-type": "application/json"}
            reply = httpx.post(
                config.webhook or "", content=body, headers=headers, timeout=config.timeout_s
            )
            outcome.append(None if reply.is_success else f"it answered {reply.status_code}")
        except Exception as error:
            outcome.append(type(error).__name__)

    # httpx times each read, so a server that trickles its answer could hold the run for ever.
    thread = threading.Thread(target=send, daemon=True)
    thread.start()
    thread.join(config.timeout_s)
    if failure := outcome[0] if outcome else f"it took over {config.timeout_s:g} s":
        raise RuntimeError(failure)
