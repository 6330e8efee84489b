"""The chat page in a real browser, against a real server."""

import json
import queue

import pytest
from playwright.sync_api import expect, sync_playwright

import hybrid
from hybrid.errors import InferenceError
from hybrid.events import Finished, Progress, Reasoning, Started, Text, Token
from tests.programs import program
from tests.serve.servers import local_client, serving, until

GREETING = "Hello! How can I help you today?"
PHONE = {"viewport": {"width": 360, "height": 700}, "has_touch": True, "is_mobile": True}
PATIENCE_MS = 60_000


class Puppet:
    """The demo model, until a test calls `say`: from then on, replies are the events that the test gives."""

    def __init__(self):
        self.session = hybrid.load("demo", gpu=False, threads=1, cache_disk=0)
        self.model, self.session.events = self.session.events, self.events
        self.requests, self.script = [], None

    def say(self, *events):
        self.script = self.script or queue.Queue()
        for event in events:
            self.script.put(event)

    def events(self, prepared, cancel):
        self.requests.append(prepared.request)
        if not (script := self.script):
            yield from self.model(prepared, cancel)
            return
        yield Started(1200, 1000)
        while not cancel.is_set():
            try:
                event = script.get(timeout=0.02)
            except queue.Empty:
                continue
            if isinstance(event, Exception):
                raise event
            yield from [Token(0), event] if isinstance(event, Text | Reasoning) else [event]
            if isinstance(event, Finished):
                return
        yield Finished("cancelled")

    def history(self):
        return [message["content"] for message in self.requests[-1].messages]


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=PATIENCE_MS)
    path = program("chromium", "chromium-browser", "google-chrome")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture(scope="module")
def served():
    puppet = Puppet()
    with serving(lambda: puppet.session) as puppet.url:
        yield puppet


@pytest.fixture
def model(served):
    served.requests, served.script = [], None
    return served


@pytest.fixture
def visit(browser, model):
    """Opens the page. Afterwards, checks that it threw nothing, broke no policy and called nobody else."""
    contexts, faults = [], []

    def visit(url=model.url, **options):
        contexts.append(
            context := browser.new_context(permissions=["clipboard-read", "clipboard-write"], **options)
        )
        context.set_default_timeout(PATIENCE_MS)
        context.on("weberror", lambda fault: faults.append(fault.error))
        context.on(
            "console", lambda line: "Content Security Policy" in line.text and faults.append(line.text)
        )
        context.on("request", lambda request: request.url.startswith(url) or faults.append(request.url))
        page = context.new_page()
        page.goto(url)
        return page

    yield visit
    for context in contexts:
        context.close()
    assert faults == []


def send(page, text):
    expect(page.get_by_label("Send", exact=True)).to_be_visible()
    page.get_by_label("Message", exact=True).fill(text)
    page.get_by_label("Send", exact=True).click()


def press(page, name):
    page.get_by_role("button", name=name, exact=True).last.click()


def settled(page, *answers):
    expect(page.locator("[aria-busy=false] .answer")).to_have_text(list(answers))


def test_a_conversation_by_keyboard_alone_is_edited_and_survives_a_reload(visit, model):
    page = visit()
    expect(page.locator("h1")).to_have_text("demo")
    expect(page.locator("#backend")).to_have_text(model.session.backend)
    page.keyboard.type("Hello\n")
    settled(page, GREETING)
    page.keyboard.type("What is 2 + 3?\n")
    settled(page, GREETING, "2 + 3 = 5.")
    assert model.history() == ["Hello", GREETING, "What is 2 + 3?"]
    page.keyboard.press("ArrowUp")
    page.keyboard.press("ControlOrMeta+a")
    page.keyboard.type("Count to 5.\n")
    settled(page, GREETING, "1, 2, 3, 4, 5.")
    page.reload()
    settled(page, GREETING, "1, 2, 3, 4, 5.")
    expect(page.locator(".bubble")).to_have_text(["Hello", "Count to 5."])
    expect(page.locator(".reasoning").first).to_be_hidden()
    page.locator("summary").first.press("Enter")
    expect(page.get_by_text("The user greets me")).to_be_visible()


def test_a_reply_and_the_strip_are_drawn_as_it_streams_and_stop_frees_the_server(visit, model):
    page = visit()
    model.say(Progress(1100, 1200))
    send(page, "Write code")
    expect(page.get_by_text("Reading the prompt: 1,100 of 1,200 tokens")).to_be_visible()
    model.say(Reasoning("Let me see."))
    expect(page.get_by_text("Let me see.")).to_be_visible()
    model.say(Text("Here:\n```python\nif a < b:\n"))
    expect(page.locator("pre")).to_have_text("if a < b:")
    expect(page.get_by_text("Let me see.")).to_be_hidden()
    expect(page.locator("#context")).to_have_text("1,202 / 16,384")
    expect(page.locator("#cached")).to_have_text("1,000")
    page.get_by_text("Here:").select_text()
    model.say(Text("    pass\n```\nDone"))
    expect(page.get_by_text("Done")).to_be_visible()
    assert page.evaluate("getSelection().toString()").strip() == "Here:"
    press(page, "Copy code")
    expect(page.get_by_text("Copied")).to_be_visible()
    assert page.evaluate("navigator.clipboard.readText()") == "if a < b:\n    pass"

    press(page, "Stop")
    expect(page.get_by_text("Stopped")).to_be_visible()
    expect(page.locator(".answer")).to_contain_text("Done")
    press(page, "Regenerate")
    expect(page.locator("[aria-busy=true] .answer")).to_be_empty()
    until(lambda: len(model.requests) == 2)
    model.say(Text("Shorter."), Finished("length", completion_tokens=1, decode_seconds=0.025))
    settled(page, "Shorter.")
    assert model.history() == ["Write code"]
    expect(page.get_by_text("Cut off at the token limit")).to_be_visible()
    expect(page.locator("#speed")).to_have_text("40.0")


def test_the_view_follows_a_stream_until_the_reader_scrolls_back(visit, model):
    page = visit()
    model.say(Text("line\n\n" * 100 + "first end"))
    send(page, "Hello")
    expect(page.get_by_text("first end")).to_be_in_viewport()
    page.get_by_label("Messages").press("Home")
    expect(page.locator(".bubble")).to_be_in_viewport()
    model.say(Text("\n\nsecond end"), Finished("stop"))
    expect(page.locator("[aria-busy=false]")).to_contain_text("second end")
    expect(page.locator(".bubble")).to_be_in_viewport()


def test_model_output_and_titles_stay_text(visit, model):
    markup = '<img src=x onerror="window.ran=1"><script>window.ran=1</script>'
    links = "[a](javascript:window.ran=1) [b](JaVaScRiPt:1) [c](data:text/html,x) [d](/metrics)"
    page = visit()
    reply = f"{markup}\n\n{links} ![picture](http://127.0.0.1:9/p.png)\n\n```{markup}\n{markup}"
    model.say(Reasoning(markup), Text(reply), Finished("stop"))
    send(page, markup)
    expect(page.locator("[aria-busy=false] .answer")).to_contain_text(markup)
    expect(page.locator(".answer")).to_contain_text(links)
    expect(page.locator("#chats a")).to_have_text(markup)
    assert page.locator("#messages :is(img, script), #chats :is(img, script)").count() == 0
    assert page.locator("#messages a").evaluate_all("all => all.map(a => a.href)") == [
        "http://127.0.0.1:9/p.png"
    ]
    assert page.evaluate("window.ran") is None


MARKDOWN = {
    "**a *b*** and ~~c~~": "<p><strong>a <em>b</em></strong> and <del>c</del></p>",
    "snake_case_name, __init__, 2*3*4, a * b": "<p>snake_case_name, __init__, 2*3*4, a * b</p>",
    r"`**a**` `` `b` `` \*c\* \(x\)": r"<p><code>**a**</code> <code>`b`</code> *c* \(x\)</p>",
    "# Title\ntext\n\n---": "<h2>Title</h2><p>text</p><hr>",
    "> a\n> > b": "<blockquote><p>a</p><blockquote><p>b</p></blockquote></blockquote>",
    "1. a\n   - b\n\n2. c": "<ol><li><p>a</p><ul><li><p>b</p></li></ul></li><li><p>c</p></li></ol>",
    "- ```\n  x\n\n    y\n  ```": "<ul><li><figure><pre><code>x\n\n  y</code></pre></figure></li></ul>",
    "````md\n```\n# x\n```\n````": "<figure><pre><code>```\n# x\n```</code></pre></figure>",
    "| a | b |\n|--|--:|\n| 1 \\| 2 | **3** |": (
        "<div><table><thead><tr><th>a</th><th>b</th></tr></thead>"
        "<tbody><tr><td>1 | 2</td><td><strong>3</strong></td></tr></tbody></table></div>"
    ),
    "(see https://a.example/x_(y)_z). [**b**](https://b.example)": (
        "<p>(see <a>https://a.example/x_(y)_z</a>). <a><strong>b</strong></a></p>"
    ),
}
RENDER = """async (texts) => {
  const { markdown } = await import("/static/markdown.js");
  const { el, patch } = await import("/static/dom.js");
  return texts.map((text) => {
    const root = el("div");
    for (let end = text.length > 200 ? text.length : 0; end <= text.length; end++)
      patch(root, markdown(text.slice(0, end)));
    for (const caption of root.querySelectorAll("figcaption")) caption.remove();
    return root.innerHTML.replace(/<(\\w+) [^>]*>/g, "<$1>");
  });
}"""


def test_markdown_streamed_a_character_at_a_time_ends_as_it_should(visit):
    page = visit()
    assert page.evaluate(RENDER, list(MARKDOWN)) == list(MARKDOWN.values())
    floods = [unit * 5000 + "\nend" for unit in ("> ", "- ", "*", "**a ", "[", "`", "_a ", "1. ", "[a](")]
    assert all("end" in html for html in page.evaluate(RENDER, floods))


def test_settings_reach_the_model_and_outlive_the_page(visit, model):
    page = visit(color_scheme="light")
    light = page.evaluate("getComputedStyle(document.body).backgroundColor")
    page.emulate_media(color_scheme="dark")
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") != light
    press(page, "Settings")
    for label, value in {
        "System prompt": "Be brief.",
        "Temperature": "0",
        "Top-k": "7",
        "Max tokens": "3",
    }.items():
        page.get_by_label(label).fill(value)
    page.get_by_label("Thinking").select_option("Off")
    page.get_by_label("Theme").select_option("Light")
    press(page, "Save")
    page.reload()
    send(page, "Hello")
    expect(page.get_by_text("Cut off")).to_be_visible()
    (request,) = model.requests
    assert model.history() == ["Be brief.", "Hello"]
    assert (request.sampling.temperature, request.sampling.top_k, request.sampling.top_p) == (0, 7, None)
    assert (request.max_tokens, request.thinking) == (3, False)
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") == light


def test_a_failure_is_shown_and_loses_nothing(visit, model):
    page = visit()
    model.say(Text("Half a"), InferenceError("the logits are not finite"))
    send(page, "Hello")
    expect(page.locator(".error")).to_contain_text("the logits are not finite")
    settled(page, "Half a")
    model.say(InferenceError("again"))
    press(page, "Retry")
    expect(page.locator(".error")).to_contain_text("again")
    settled(page, "Half a")
    model.say(Text("Unfinished"))
    press(page, "Retry")
    expect(page.locator(".answer")).to_have_text("Unfinished")
    page.reload()
    settled(page, "Unfinished")
    send(page, "word " * 20_000)
    expect(page.locator(".error")).to_contain_text("context length of 16384")
    expect(page.locator(".bubble")).to_have_count(2)


def test_tabs_share_versioned_chats_and_leave_alone_what_they_cannot_read(visit):
    page = visit()
    foreign = {"hybrid.chat.new": '{"version": 2}', "hybrid.chat.torn": '{"version": 1, "mess'}
    page.evaluate("items => Object.assign(localStorage, items)", foreign)
    other = page.context.new_page()
    other.goto(page.url)
    expect(other.locator("#notice")).to_contain_text("2 saved chat(s)")
    for tab, text, answer in ((page, "Hello", GREETING), (other, "What is 2 + 3?", "2 + 3 = 5.")):
        send(tab, text)
        settled(tab, answer)
    expect(page.locator("#chats a")).to_have_text(["What is 2 + 3?", "Hello"])
    press(page, "New chat")
    settled(page)
    page.get_by_role("link", name="What is").click()
    settled(page, "2 + 3 = 5.")
    page.once("dialog", lambda dialog: dialog.accept())
    press(page, "Delete Hello")
    expect(other.locator("#chats a")).to_have_text(["What is 2 + 3?"])
    stored = page.evaluate("({ ...localStorage })")
    assert [json.loads(stored[name])["version"] for name in stored.keys() - foreign.keys()] == [1]
    assert foreign.items() <= stored.items()


def test_a_phone_needs_no_sideways_scrolling_and_has_a_drawer(visit, model):
    page = visit(**PHONE)
    model.say(Text(f"{'x' * 300}\n```\n{'y' * 300}\n```\n{'|cell' * 20}|\n{'|-' * 20}|"), Finished("stop"))
    send(page, "z" * 300)
    expect(page.get_by_role("button", name="Regenerate")).to_be_in_viewport()
    expect(page.locator("#speed")).to_be_in_viewport(ratio=1)
    for name in ("html", "#scroller"):
        assert page.locator(name).evaluate("node => node.scrollWidth") == 360
    expect(page.get_by_role("navigation")).to_be_hidden()
    press(page, "Conversations")
    press(page, "New chat")
    expect(page.get_by_role("navigation")).to_be_hidden()
    settled(page)


def test_the_page_asks_for_the_key_and_keeps_it_for_the_tab_only(visit):
    with serving(lambda: hybrid.load("demo", gpu=False, threads=1, cache_disk=0), api_key="sesame") as url:
        page = visit(url)
        for hint, key in (("needs a key", "wrong"), ("refused that key", "sesame")):
            expect(page.get_by_text(hint)).to_be_visible()
            page.keyboard.type(f"{key}\n")
        expect(page.locator("h1")).to_have_text("demo")
        page.reload()
        send(page, "Hello")
        settled(page, GREETING)
        assert "sesame" not in page.evaluate("JSON.stringify(localStorage)")
    expect(page.locator("#backend")).to_have_text("offline")


def test_the_policy_allows_nothing_but_the_servers_own_files(model):
    policy = local_client().get(model.url).headers["content-security-policy"]
    sources = {name: rest for name, *rest in map(str.split, policy.split(";"))}
    assert sources["default-src"] == sources["frame-ancestors"] == ["'none'"]
    assert sources["script-src"] == sources["connect-src"] == sources["img-src"] == ["'self'"]
