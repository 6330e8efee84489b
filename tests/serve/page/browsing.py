"""Drives the chat page in a browser, behind a proxy through which a test can write the model's replies."""

import contextlib
import http.client
import json
import os
import select
import threading
from collections import deque
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from playwright.sync_api import expect, sync_playwright

from tests.support.programs import program
from tests.support.servers import PATIENCE

GREETING = "Hello! How can I help you today?"
# Playwright turns off the rest of Firefox's own traffic, and all of Chromium's.
QUIET = {
    f"{name}.enabled": False
    for name in (
        "toolkit.telemetry",
        "network.captive-portal-service",
        "browser.region.update",
        "dom.push.connection",
    )
}
PHONE = {"viewport": {"width": 360, "height": 700}, "has_touch": True, "is_mobile": True}


@contextlib.contextmanager
def launched_browser():
    """Yields Chromium, or Firefox if `HYBRID_TEST_BROWSER` is `firefox`. Playwright 1.60 can drive it."""
    expect.set_options(timeout=1000 * PATIENCE)
    with sync_playwright() as playwright:
        if os.environ.get("HYBRID_TEST_BROWSER") == "firefox":
            path = program("firefox", "firefox-esr")
            yield playwright.firefox.launch(
                channel="moz-firefox", executable_path=path, firefox_user_prefs=QUIET
            )
        else:
            path = program("chromium", "chromium-browser", "google-chrome")
            yield playwright.chromium.launch(executable_path=path, args=["--disable-gpu", "--disable-quic"])


def text(content):
    return {"choices": [{"delta": {"content": content}}]}


def reasoning(content):
    return {"choices": [{"delta": {"reasoning_content": content}}]}


def finished(reason="stop", **fields):
    return {"choices": [{"delta": {}, "finish_reason": reason}], **fields}


def failed(message):
    return {"error": {"message": message}}


class Proxy(ThreadingHTTPServer):
    """Passes requests on to a server. After `say`, those that it accepts get the test's chunks as replies."""

    request_queue_size = 64

    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), Forwarder)
        self.upstream, self.url = upstream.removeprefix("http://"), f"http://127.0.0.1:{self.server_port}"
        self.requests, self.script = [], None  # the bodies of the accepted chat requests; chunks to send
        self.answers = {}  # by path, JSON to send in place of the server's
        self.down = False  # whether chat requests get no answer
        self.replying = threading.Lock()

    def say(self, *chunks):
        if self.script is None:
            self.script = deque()
        self.script.extend(chunks)

    def history(self):
        return [message["content"] for message in self.requests[-1]["messages"]]


class Forwarder(BaseHTTPRequestHandler):
    def forward(self):
        proxy, is_chat = self.server, self.path == "/v1/chat/completions"
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if is_chat and proxy.down:
            return
        if self.path in proxy.answers:
            self.begin(200, [("Content-Type", "application/json")])
            self.wfile.write(json.dumps(proxy.answers[self.path]).encode())
            return
        with contextlib.closing(http.client.HTTPConnection(proxy.upstream)) as upstream:
            upstream.request(self.command, self.path, body, dict(self.headers))
            answer, script = upstream.getresponse(), proxy.script
            self.begin(answer.status, answer.getheaders())
            if accepted := is_chat and answer.status == 200:
                proxy.requests.append(json.loads(body))
            if not accepted or script is None:
                while data := answer.read1():
                    self.wfile.write(data)
                return
        with proxy.replying:
            self.play(script)

    def begin(self, status, headers):
        self.send_response_only(status)
        for name, value in headers:
            if name.lower() != "transfer-encoding":
                self.send_header(name, value)
        self.end_headers()

    def play(self, script):
        """Sends chunks as they are given, until the last or until the page hangs up."""
        while not select.select([self.connection], [], [], 0 if script else 0.02)[0]:
            if script:
                chunk = script.popleft()
                self.wfile.write(f"data: {json.dumps(chunk)}\n\n".encode())
                if "error" in chunk or "finish_reason" in chunk["choices"][0]:
                    self.wfile.write(b"data: [DONE]\n\n")
                    return

    def do_GET(self):
        with contextlib.suppress(ConnectionError):
            self.forward()

    do_POST = do_GET


def box(page):
    return page.get_by_label("Message", exact=True)


def send(page, message):
    box(page).fill(message)
    press(page, "Send")


def press(page, name):
    page.get_by_role("button", name=name, exact=True).last.click()


def settled(page, *answers):
    expect(page.locator("[aria-busy=false] .answer")).to_have_text(list(answers))


def chat(page, message):
    """Sends a message, and waits for the end of its reply."""
    replies = page.locator("[aria-busy=false]")
    count = replies.count()
    send(page, message)
    expect(replies).to_have_count(count + 1)


def attach(page, name, kind, data):
    page.locator("#files").set_input_files({"name": name, "mimeType": kind, "buffer": data})


def another_tab(page):
    other = page.context.new_page()
    other.goto(page.url)
    return other


def save_settings(page, typed=(), **chosen):
    press(page, "Settings")
    for label in typed:
        page.get_by_label(label).fill(typed[label])
    for label, value in chosen.items():
        page.get_by_label(label).select_option(value)
    press(page, "Save")


def manage(page, name, answer=""):
    """Presses a button in the list of chats, such as "Delete Hello", and accepts any question."""
    if not name.startswith("Export"):
        page.once("dialog", lambda dialog: dialog.accept(answer))
    page.get_by_role("link", name=name.partition(" ")[2]).hover()
    press(page, name)
