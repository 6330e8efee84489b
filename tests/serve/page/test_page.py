"""The chat page in a real browser, against a real server."""

import base64
import io
import json
import re
from dataclasses import replace

from PIL import ExifTags, Image
from playwright.sync_api import expect

import hybrid
from hybrid.cli import conversation
from tests.hybrid.text.test_attachments import pdf
from tests.serve.page.browsing import (
    GREETING,
    PHONE,
    another_tab,
    attach,
    box,
    chat,
    failed,
    finished,
    manage,
    press,
    reasoning,
    save_settings,
    send,
    settled,
    text,
)
from tests.support.servers import local_client, serving, until


def test_a_conversation_by_keyboard_alone_is_edited_and_survives_a_reload(visit, model, client):
    page = visit()
    expect(page.locator("h1")).to_have_text("demo")
    expect(page.locator("#backend")).to_have_text(client.get("/health").json()["backend"])
    page.keyboard.type("Hello\n")
    settled(page, GREETING)
    page.keyboard.type("What is 2 + 3?\n")
    settled(page, GREETING, "2 + 3 = 5.")
    assert model.history() == ["Hello", GREETING, "What is 2 + 3?"]
    expect(page.locator("#strip")).to_contain_text(
        re.compile(r"[1-9]\d+ / 16,384 context\s+[1-9]\d* cached\s+[\d.]+ t")
    )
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
    page.evaluate("navigator.clipboard.writeText = async (text) => (window.copied = text); 0")
    usage = {"total_tokens": 1202, "completion_tokens": 2, "prompt_tokens_details": {"cached_tokens": 1000}}
    model.say(text("") | {"prompt_progress": {"processed": 1100, "total": 1200}})
    send(page, "Write code")
    expect(page.get_by_text("Reading the prompt: 1,100 of 1,200 tokens")).to_be_visible()
    model.say(reasoning("Let me see."))
    expect(page.get_by_text("Let me see.")).to_be_visible()
    model.say(text("Here:\n```python\nif a < b:\n") | {"usage": usage})
    expect(page.locator("pre")).to_have_text("if a < b:")
    expect(page.get_by_text("Let me see.")).to_be_hidden()
    expect(page.locator("#context")).to_have_text("1,202 / 16,384")
    expect(page.locator("#cached")).to_have_text("1,000")
    page.evaluate("{ const set = setTimeout; window.setTimeout = (f, ms) => ms === 1500 || set(f, ms); } 0")
    press(page, "Copy code")  # its label now stays for the whole test, unless a redraw takes it
    expect(page.get_by_text("Copied")).to_be_visible()
    page.get_by_text("Here:").select_text()
    model.say(text("    pass\n```\nDone"))
    expect(page.get_by_text("Done")).to_be_visible()
    expect(page.locator(".answer .pending")).to_have_count(0)
    assert page.evaluate("getSelection().toString()").strip() == "Here:"
    press(page, "Copied")
    until(lambda: page.evaluate("window.copied") == "if a < b:\n    pass")

    press(page, "Stop")
    expect(page.get_by_text("Stopped")).to_be_visible()
    expect(page.locator(".answer")).to_contain_text("Done")
    press(page, "Regenerate")
    expect(page.locator("[aria-busy=true] .answer")).to_be_empty()
    until(lambda: len(model.requests) == 2)
    model.say(text("Shorter."), finished("length", usage=usage, timings={"predicted_per_second": 40}))
    settled(page, "Shorter.")
    assert model.history() == ["Write code"]
    expect(page.get_by_text("Cut off at the token limit")).to_be_visible()
    expect(page.locator("#speed")).to_have_text("40.0")


def test_the_view_follows_a_stream_until_the_reader_scrolls_back(visit, model):
    page = visit()
    model.say(text("line\n\n" * 100 + "first end"))
    send(page, "Hello")
    expect(page.get_by_text("first end")).to_be_in_viewport()
    page.get_by_label("Messages").press("Home")
    expect(page.locator(".bubble")).to_be_in_viewport()
    model.say(text("\n\nsecond end"), finished())
    expect(page.locator("[aria-busy=false]")).to_contain_text("second end")
    expect(page.locator(".bubble")).to_be_in_viewport()


def test_model_output_and_titles_stay_text(visit, model):
    markup = '<img src=x onerror="window.ran=1"><script>window.ran=1</script>'
    links = "[a](javascript:window.ran=1) [b](JaVaScRiPt:1) [c](data:text/html,x) [d](/metrics)"
    page = visit()
    reply = f"{markup}\n\n{links} ![image](http://127.0.0.1:9/p.png)\n\n```{markup}\n{markup}"
    model.say(reasoning(markup), text(reply), finished())
    send(page, markup)
    expect(page.locator("[aria-busy=false] .answer:not(:has(.pending))")).to_contain_text(markup)
    expect(page.locator(".answer")).to_contain_text(links)
    expect(page.locator("#chats a")).to_have_text(markup)
    assert page.locator("#messages :is(img, script), #chats :is(img, script)").count() == 0
    assert page.locator("#messages a").evaluate_all("all => all.map(a => a.href)") == [
        "http://127.0.0.1:9/p.png"
    ]
    assert page.evaluate("window.ran") is None


REPLY = r"""2**3 and 3**2, (a+b)*(c+d)*(e+f) 🦙 in C:\Users\me\.ssh

$\hat{y}_{i} - \bar{y}_{i}$ is
$$
x
- 3x
+ 2
$$

1. Run:
→- this
→  ```python
→  if a:
→      b()
→  ```

$$ u = 5 \\ v = 1 \tag{2} $$

$\begin{array}{c} 7 \\ \hline 8 \\ \hline \end{array}$ \(\ce{H2O}\), $20 (R$ 100), ($$) and ($$), H$_2$O

src\*.py, $_.Name and $_.Id, char *p, *q; int* r, **API**s

1. Run:
   ```
flush
   ```
2. Next

| a | b |
|---|---|
| $|x|$ | end |""".replace("→", "\t")


def test_maths_paths_and_nested_code_end_the_same_streamed_as_reloaded(visit, model):
    page = visit()
    model.say()
    send(page, "Hello")
    for at in range(0, len(REPLY), 90):
        with page.expect_response("**/markdown"):
            model.say(text(REPLY[at : at + 90]))
    model.say(finished())
    answer = page.locator("[aria-busy=false] .answer:not(:has(.pending))")
    expect(answer.locator("p").first).to_have_text(REPLY.partition("\n")[0])
    expect(answer.locator("math msub")).to_have_count(3)
    expect(answer.locator("math[display=block]").first).to_have_text("x\N{MINUS SIGN}3x+2")
    assert answer.locator("ol ul pre").text_content() == "if a:\n    b()"
    expect(answer.locator("pre .keyword")).to_have_text("if")
    expect(answer.locator("td")).to_have_text(["|x|", "end"])
    rows = answer.locator("mtr")
    expect(rows).to_have_text(["u=5", "v=1(2)", "7", "8"])
    assert rows.nth(0).bounding_box()["y"] < rows.nth(1).bounding_box()["y"]
    expect(rows.last.locator("mtd")).to_have_css("border-top-style", "solid")
    expect(answer.locator("mtable").last).to_have_css("border-bottom-style", "solid")
    expect(answer).to_contain_text(r"\(\ce{H2O}\), $20 (R$ 100), ($$) and ($$), H2O")
    expect(answer).to_contain_text(r"src\*.py, $_.Name and $_.Id, char *p, *q; int* r, APIs")
    expect(answer.locator("ol").last.locator("pre, p")).to_have_text(["Run:", "flush", "Next"])
    streamed = answer.inner_html()
    page.reload()
    assert answer.inner_html() == streamed


def test_a_long_reply_is_parsed_once_shows_without_the_parser_and_prints_whole(visit, model):
    page, sent = visit(), []
    page.on(
        "request", lambda call: call.url.endswith("/markdown") and sent.append(call.post_data_json["text"])
    )
    model.say(text(f"{'word ' * 100}\n\n" * 60 + "*first*\n"))
    send(page, "Hello")
    expect(page.locator(".answer em")).to_have_text("first")
    page.route("**/markdown", lambda route: route.abort())
    with page.expect_request("**/markdown"):
        model.say(text("and *second*"), finished())
    expect(page.locator("[aria-busy=false] p").last).to_have_text("first and *second*")
    assert sent[1] == "*first*\nand *second*"
    assert page.pdf().count(b"/Type /Page\n") > 3


def test_settings_reach_the_model_and_outlive_the_page(visit, model):
    page = visit(color_scheme="light")
    light = page.evaluate("getComputedStyle(document.body).backgroundColor")
    page.emulate_media(color_scheme="dark")
    expect(page.locator("body")).not_to_have_css("background-color", light)
    typed = {"System prompt": "Be brief.", "Temperature": "0", "Top-k": "7", "Max tokens": "3"}
    save_settings(page, typed, Thinking="Off", Theme="Light")
    page.reload()
    send(page, "Hello")
    expect(page.get_by_text("Cut off")).to_be_visible()
    (request,) = model.requests
    assert model.history() == ["Be brief.", "Hello"]
    assert (request["temperature"], request["top_k"], request.get("top_p")) == (0, 7, None)
    assert (request["max_tokens"], request["chat_template_kwargs"]) == (3, {"enable_thinking": False})
    expect(page.locator("body")).to_have_css("background-color", light)


def test_a_failure_is_shown_and_loses_nothing(visit, model):
    page = visit()
    model.say(text("Half a"), failed("the logits are not finite"))
    send(page, "Hello")
    expect(page.locator(".error")).to_contain_text("the logits are not finite")
    settled(page, "Half a")
    model.say(failed("again"))
    press(page, "Retry")
    expect(page.locator(".error")).to_contain_text("again")
    settled(page, "Half a")
    model.say(text("Unfinished"))
    press(page, "Retry")
    expect(page.locator(".answer")).to_have_text("Unfinished")
    page.reload()
    settled(page, "Unfinished")


def test_tabs_share_versioned_chats_and_leave_alone_what_they_cannot_read(visit):
    page = visit()
    foreign = {"hybrid.chat.new": '{"version": 2}', "hybrid.chat.torn": '{"version": 1, "mess'}
    page.evaluate("items => Object.assign(localStorage, items)", foreign)
    other = another_tab(page)
    expect(other.locator("#notice")).to_contain_text("2 saved chat(s)")
    for tab, message, answer in ((page, "Hello", GREETING), (other, "What is 2 + 3?", "2 + 3 = 5.")):
        send(tab, message)
        settled(tab, answer)
    expect(page.locator("#chats a")).to_have_text(["What is 2 + 3?", "Hello"])
    press(page, "New chat")
    settled(page)
    page.get_by_role("link", name="What is").click()
    settled(page, "2 + 3 = 5.")
    manage(page, "Delete Hello")
    expect(other.locator("#chats a")).to_have_text(["What is 2 + 3?"])
    assert page.evaluate("({ ...localStorage })") == foreign

    manage(page, "Rename What is 2 + 3?", "Café Øst")
    page.get_by_label("Search chats").fill("cafe ost = 5.")
    expect(page.locator("#chats a")).to_have_count(1)
    page.get_by_label("Search chats").fill("absent")
    expect(page.locator("#chats a")).to_have_count(0)


def test_the_theme_changes_no_system_prompt_and_a_wild_temperature_is_refused(visit, model):
    page = visit()
    chat(page, "Hello")
    press(page, "New chat")
    settled(page)
    save_settings(page, {"System prompt": "Be brief."})
    page.get_by_role("link", name="Hello").click()
    settled(page, GREETING)
    save_settings(page, Theme="Dark")
    chat(page, "Hello")
    assert model.history() == ["Hello", GREETING, "Hello"]
    press(page, "New chat")
    settled(page)
    chat(page, "Hello")
    assert model.history() == ["Be brief.", "Hello"]
    save_settings(page, {"Temperature": "500"})
    expect(page.locator("#settings input:invalid")).to_be_visible()


def test_two_tabs_take_turns_in_one_chat_and_a_deleted_chat_stays_deleted(visit, model):
    page = visit()
    model.say(text("One"))
    send(page, "First")
    expect(page.locator(".answer")).to_have_text("One")
    other = another_tab(page)
    send(other, "Second")
    expect(other.get_by_text("Waiting for the reply before it")).to_be_visible()
    model.say(text(" more"), finished(), text("Two"), finished())
    for tab in (page, other):
        settled(tab, "One more", "Two")
    assert model.history() == ["First", "One more", "Second"]

    press(other, "Settings")
    other.get_by_label("System prompt").fill("Be brief.")
    manage(page, "Delete First")
    expect(page.locator("#chats a")).to_have_count(0)
    press(other, "Save")
    other.reload()
    expect(other.locator("#welcome")).to_be_visible()
    expect(other.locator("#chats a")).to_have_count(0)


def test_edits_and_regenerations_are_versions_even_if_they_fail_or_stop(visit, model):
    page = visit()
    for _ in range(3):
        chat(page, "Hello")
    page.route("**/completions", lambda route: route.abort())
    page.get_by_role("button", name="Edit", exact=True).first.click()
    page.get_by_label("Edit message").fill("Changed")
    press(page, "Resend")
    expect(page.locator(".error")).to_contain_text("cannot be reached")
    page.unroute("**/completions")
    page.reload()
    expect(page.locator(".bubble")).to_have_text(["Changed"])
    press(page, "Previous version")
    settled(page, *[GREETING] * 3)

    model.say()
    press(page, "Regenerate")
    until(lambda: page.title() and len(model.requests) == 4)
    press(page, "Stop")
    settled(page, *[GREETING] * 3)
    press(page, "Regenerate")
    until(lambda: page.title() and len(model.requests) == 5)
    model.say(text("Half"))
    expect(page.locator(".answer").last).to_have_text("Half")
    press(page, "Stop")
    settled(page, GREETING, GREETING, "Half")
    expect(page.locator(".version")).to_have_text(["1 / 2", "2 / 2"])
    press(page, "Previous version")
    settled(page, *[GREETING] * 3)


def test_a_regeneration_that_fails_or_stops_misplaces_nothing(visit, model):
    page = visit()
    for number in "123":
        model.say(text(f"A{number}"), finished())
        chat(page, f"Q{number}")
    first = page.get_by_role("button", name="Regenerate").first
    first.click()
    send(page, "Q4")
    expect(page.get_by_text("Waiting for the reply before it")).to_be_visible()
    page.keyboard.press("Escape")
    expect(page.get_by_text("Get a reply")).to_be_visible()
    expect(page.locator(".bubble, .answer")).to_have_text(["Q1", "A1", "Q2", "A2", "Q3", "A3", "Q4"])
    expect(page.locator(".version")).to_have_count(0)

    model.down = True
    first.click()
    expect(page.locator(".error")).to_contain_text("cannot be reached")
    model.down = False
    model.say(text("Again"), finished())
    press(page, "Retry")
    settled(page, "Again")
    assert model.history() == ["Q1"]
    page.get_by_label("Previous version").press("Enter")
    settled(page, "A1", "A2", "A3")
    expect(page.get_by_label("Next version")).to_be_focused()


def test_every_tabs_draft_survives_until_it_is_sent(visit, model):
    page = visit()
    model.say(*[text("Yes"), finished()] * 4)
    chat(page, "Hello")
    attach(page, "a.txt", "text/plain", b"kept")
    expect(page.locator("#attached .file")).to_have_count(1)
    box(page).fill("From A")
    other = another_tab(page)
    expect(box(other)).to_have_value("From A")
    press(other, "Remove a.txt")
    chat(other, "From B")
    expect(other.locator("#drafts")).to_contain_text("From A")
    box(other).fill("Second of B")
    expect(page.locator("#drafts")).to_contain_text("Second of B")
    page.close()

    page = another_tab(other)
    expect(box(page)).to_have_value("Second of B")
    press(page, "Send")
    expect(box(other)).to_have_value("")
    other.close()
    settled(page, *["Yes"] * 3)
    press(page, "Unsent: From A")
    press(page, "Send")
    settled(page, *["Yes"] * 4)
    assert model.history()[-1] == "a.txt:\n```\nkept\n```\n\nFrom A"
    assert page.evaluate("localStorage.length") == 0


def test_each_chat_keeps_its_draft_and_its_open_edit(visit):
    page = visit()
    chat(page, "Hello")
    box(page).fill("For the first")
    press(page, "Edit")
    page.get_by_label("Edit message").fill("Half edited")
    save_settings(page, Theme="Dark")
    expect(page.get_by_label("Edit message")).to_have_value("Half edited")
    press(page, "New chat")
    expect(box(page)).to_have_value("")
    box(page).fill("For a new one")
    page.reload()
    expect(box(page)).to_have_value("For a new one")
    page.get_by_role("link", name="Hello").click()
    expect(box(page)).to_have_value("For the first")
    expect(page.get_by_label("Edit message")).to_have_value("Half edited")


def test_a_double_click_sends_once_and_another_chat_queues_behind_it(visit, model):
    page = visit()
    model.say(text("One"))
    box(page).fill("First")
    page.get_by_label("Send", exact=True).dblclick(delay=50)
    expect(page.locator("[aria-busy=true] .answer")).to_have_text("One")
    press(page, "New chat")
    expect(page.get_by_label("Stop")).to_be_hidden()
    page.keyboard.type("Second\n")
    expect(page.get_by_text("Waiting")).not_to_have_count(0)
    press(page, "Stop")
    expect(page.get_by_text("Get a reply")).to_be_visible()
    page.get_by_role("link", name="First").click()
    model.say(text(" more"), finished())
    settled(page, "One more")
    expect(page.locator(".bubble")).to_have_text(["First"])


def test_an_overlong_message_or_chat_has_a_way_on(visit, model):
    page = visit()
    model.say(*[text("Yes"), finished()] * 4)
    chat(page, "Hello")
    send(page, "word " * 20_000)
    expect(page.locator(".error")).to_contain_text(
        re.compile("too long even without.*context length of 16384")
    )
    expect(page.locator(".error button")).to_have_text(["Edit the message"])
    press(page, "Edit the message")
    expect(page.get_by_label("Edit message")).to_be_focused()
    chat(page, "Short")
    assert model.history() == ["Hello", "Yes", "Short"]
    chat(page, "1 " * 5000)
    send(page, "2 " * 5000)
    press(page, "Leave out the oldest turns")
    settled(page, *["Yes"] * 4)
    assert model.history() == ["2 " * 5000]

    model.say(reasoning("Hm"), finished("length", usage={"total_tokens": 16384}))
    page.get_by_role("button", name="Regenerate").nth(1).click()  # a turn that was left out
    expect(page.locator(".error")).to_contain_text("The context filled")
    assert model.history() == ["Hello", "Yes", "Short"]
    expect(page.locator(".error button")).to_have_count(3)
    model.say(text("Briefly"), finished())
    press(page, "Answer without thinking")
    settled(page, "Yes", "Briefly")
    assert model.requests[-1]["chat_template_kwargs"] == {"enable_thinking": False}


PNG = (  # two red pixels
    "iVBORw0KGgoAAAANSUhEUgAAAAIAAAABCAIAAAB7QOjdAAAADUlEQVR4nGP4z8AARAAI/gH/xp559wAAAABJRU5ErkJggg=="
)
HAND_IN = """(box, [kind, name, text]) => {
  const data = new DataTransfer();
  data.items.add(new File([text], name));
  const event = new Event(kind, { bubbles: true, cancelable: true });
  box.dispatchEvent(Object.assign(event, { clipboardData: data, dataTransfer: data }));
}"""


def test_a_pasted_image_gets_its_colour_from_the_demo(visit):
    page = visit()
    paste = HAND_IN.replace("[text], name", "[Uint8Array.from(text)], name, { type: 'image/png' }")
    box(page).evaluate(paste, ["paste", "red.png", [*base64.b64decode(PNG)]])
    expect(page.locator("#attached .file")).to_have_count(1)
    send(page, "What colour is this?")
    settled(page, "Red.")


def test_a_large_photo_is_sent_scaled_and_upright_whether_attached_or_imported(visit, tmp_path):
    exif, file = Image.Exif(), io.BytesIO()
    exif[ExifTags.Base.Orientation] = 6
    Image.effect_noise((3200, 1600), 60).save(file, "JPEG", quality=95, exif=exif)
    assert file.tell() > 2 << 20
    url = f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
    turn = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}
    conversation.save(str(tmp_path / "chat.json"), conversation.Conversation(turns=(turn,)), "demo")
    page = visit()
    page.route("**/completions", lambda route: route.abort())
    page.locator("#import").set_input_files(tmp_path / "chat.json")
    expect(page.locator("#messages canvas")).to_be_visible()
    attach(page, "photo.jpg", "image/jpeg", file.getvalue())
    with page.expect_request("**/completions") as call:
        press(page, "Send")
    urls = [message["content"][0]["image_url"]["url"] for message in call.value.post_data_json["messages"]]
    sizes = [Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))).size for url in urls]
    assert sizes == [(1280, 2560)] * 2


def test_leaving_a_chat_while_its_image_is_read_sends_no_other_chats_draft(visit):
    page = visit()
    chat(page, "Hello")
    box(page).fill("Not yet")
    press(page, "New chat")
    settled(page)
    page.evaluate("() => { createImageBitmap = () => new Promise((resolve) => (window.decoded = resolve)) }")
    attach(page, "red.png", "image/png", base64.b64decode(PNG))
    send(page, "What?")
    page.get_by_role("link", name="Hello").click()
    expect(box(page)).to_have_value("Not yet")
    page.evaluate("decoded()")
    page.wait_for_function("() => JSON.stringify(localStorage).includes('red.png')")
    assert box(page).input_value() == "Not yet"


STORED_FILES = "import('./static/database.js').then((database) => database.keys('files'))"


def test_a_chat_whose_file_is_gone_goes_on_and_a_deleted_chat_takes_its_files(visit, model):
    page = visit()
    model.say(*[text("Yes"), finished()] * 2)
    for name in ("a.txt", "b.txt"):
        attach(page, name, "text/plain", b"kept")
    chat(page, "First")
    page.evaluate(
        f"{STORED_FILES}.then(async ([id]) => (await import('./static/database.js')).remove('files', id))"
    )
    chat(page, "Second")
    assert model.history()[0].count(".txt is no longer stored") == model.history()[0].count("kept") == 1
    with page.expect_download():
        manage(page, "Export First")
    manage(page, "Delete First")
    until(lambda: page.evaluate(STORED_FILES) == [])


def test_an_edit_can_leave_out_a_file_that_is_too_long(visit, model):
    page = visit()
    attach(page, "long.txt", "text/plain", b"word " * 20_000)
    attach(page, "short.txt", "text/plain", b"word")
    send(page, "Hello")
    press(page, "Edit the message")
    press(page, "Remove long.txt")
    press(page, "Resend")
    expect(page.locator("[aria-busy=false]")).to_have_count(1)
    assert model.history() == ["short.txt:\n```\nword\n```\n\nHello"]
    press(page, "Previous version")
    expect(page.locator("#messages .file")).to_have_text(["long.txt", "short.txt"])


def test_the_end_of_a_reply_stays_in_view_when_the_box_grows(visit, model):
    page = visit()
    model.say(text("line\n\n" * 50 + "*end*"), finished())
    chat(page, "Hello")
    expect(page.locator(".answer em")).to_be_in_viewport()
    for typed in ("line\n" * 8, "line\n" * 8 + "more"):
        box(page).fill(typed)
        page.evaluate("new Promise((resolve) => requestAnimationFrame(() => requestAnimationFrame(resolve)))")
        expect(page.locator(".answer em")).to_be_in_viewport()


def test_files_reach_the_chosen_model_and_travel_through_the_terminals_format(visit, model, tmp_path):
    model.answers = {
        "/v1/models": {
            "data": [{"id": "embedder", "embedding": True}, {"id": "demo"}, {"id": "blind", "default": True}]
        },
        "/props?model=blind": {"modalities": {"vision": False}, "context_length": 2048},
    }
    page = visit()
    expect(page.get_by_label("Model").locator("option")).to_have_text(["blind", "demo"])
    expect(page.locator("#context")).to_have_text("0 / 2,048")
    Image.new("RGB", (4, 4), "red").save(tmp_path / "scan.tif")
    files = {
        "red.png": base64.b64decode(PNG),
        "torn.png": b"PNG",
        "a.bin": b"\xff\x00\x00",
        "paper.pdf": pdf("Findings"),
    }
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    with page.expect_file_chooser() as chooser:
        press(page, "Attach")
    chooser.value.set_files([tmp_path / name for name in (*files, "scan.tif")])
    expect(page.locator("#notice")).to_contain_text(
        re.compile("attach torn.png: it.*attach a.bin: it.*not a PDF")
    )
    for handed in (["paste", "a.txt", "café\n"], ["drop", "b.md", "```"]):
        box(page).evaluate(HAND_IN, handed)
    send(page, "What?")
    expect(page.locator("#notice")).to_have_text(re.compile("^blind cannot see images. Remove"))
    page.reload()
    expect(page.locator("#attached .file")).to_have_count(5)
    page.get_by_label("Model").select_option("demo")
    expect(page.locator("#context")).to_have_text("0 / 16,384")
    expect(page.locator("#notice")).to_be_hidden()
    model.say(text("Red") | {"model": "demo"}, finished("length"))
    press(page, "Send")
    settled(page, "Red")
    (content,) = model.history()
    assert [part["type"] for part in content] == ["image_url", "file", "image_url", "text"]
    assert content[0]["image_url"]["url"] == f"data:image/png;base64,{PNG}"
    assert content[-1]["text"] == "a.txt:\n```\ncafé\n```\n\nb.md:\n````\n```\n````\n\nWhat?"
    assert model.requests[-1]["model"] == "demo"
    page.get_by_label("Model").select_option("blind")
    expect(page.locator("#notice")).to_contain_text("blind cannot see images, so it answers without")
    expect(page.locator(".author")).to_have_text("demo")

    def exported(title):
        with page.expect_download() as download:
            manage(page, f"Export {title}")
        return conversation.load(str(download.value.path()))

    saved = exported("What?")
    saved = replace(
        saved, system="Be brief.", thinking=False, turns=(saved.turns[0] | {"omitted": True}, saved.turns[1])
    )
    conversation.save(str(tmp_path / "chat.json"), saved, saved.model)
    (tmp_path / "cut.json").write_text((tmp_path / "chat.json").read_text("utf-8")[:99])
    manage(page, "Rename What?", "Café")
    expect(page.get_by_label("Rename Café")).to_be_focused()
    assert exported("Café").title == "Café"
    page.locator("#import").set_input_files([tmp_path / "chat.json", tmp_path / "cut.json"])
    expect(page.locator("#notice")).to_contain_text(
        "Could not import cut.json: it is not a saved chat, or is cut"
    )
    expect(page.get_by_role("img", name="red.png")).to_have_attribute("width", "2")
    expect(page.locator(".omitted .file")).to_have_text(["", "paper.pdf", "scan.tif", "a.txt", "b.md"])
    expect(page.locator(".bubble")).to_have_text(["What?"])
    assert exported("What?") == saved
    expect(page.locator("#notice")).to_be_hidden()
    manage(page, "Delete Café")
    expect(page.get_by_label("Delete What?")).to_be_focused()


def test_without_a_database_the_page_warns_goes_on_and_erases_no_old_chat(visit):
    page = visit()
    old = json.dumps({"version": 1, "id": "a", "messages": [{"role": "user", "content": "Old"}]})
    page.add_init_script(f"localStorage['hybrid.chat.a'] = {json.dumps(old)}")  # before the page can move it
    page.add_init_script("indexedDB.open = () => { throw new DOMException('', 'SecurityError') }")
    page.reload()
    chat(page, "Hello")
    expect(page.locator("#notice")).to_contain_text("storage is full or off")
    expect(page.locator("#chats a")).to_have_text(["Hello", "Old"])
    assert page.evaluate("localStorage['hybrid.chat.a']") == old


def test_a_phone_needs_no_sideways_scrolling_and_has_a_drawer(visit, model):
    page = visit(**PHONE)
    model.say(text(f"{'x' * 300}\n```\n{'y' * 300}\n```\n{'|cell' * 20}|\n{'|-' * 20}|"), finished())
    send(page, "z" * 300)
    expect(page.get_by_role("button", name="Regenerate")).to_be_in_viewport()
    expect(page.locator("#speed")).to_be_in_viewport(ratio=1)
    for name in ("html", "#scroller"):
        assert (
            page.locator(name).evaluate("node => node.scrollWidth <= node.clientWidth && innerWidth") == 360
        )
    expect(page.get_by_role("navigation")).to_be_hidden()
    files = [{"name": f"{n}{'x' * 40}.txt", "mimeType": "text/plain", "buffer": b"a"} for n in range(11)]
    page.locator("#files").set_input_files([*files, files[0] | {"name": "y" * 250, "buffer": b"\0\xff\0"}])
    for name in ("Dismiss", "Send"):
        expect(page.get_by_role("button", name=name, exact=True)).to_be_in_viewport(ratio=1)
    page.locator("#attached button").first.dblclick(delay=50)
    expect(page.locator("#attached .file")).to_have_count(10)
    press(page, "Conversations")
    sizes = "all => all.filter((b) => b.offsetWidth).flatMap((b) => [b.offsetWidth, b.offsetHeight])"
    assert min(page.locator("button").evaluate_all(sizes)) >= 44
    press(page, "New chat")
    expect(page.get_by_role("navigation")).to_be_hidden()
    settled(page)
    press(page, "Conversations")
    page.set_viewport_size({"width": 900, "height": 360})
    page.get_by_role("button", name="Settings").tap()
    expect(page.locator("#settings")).to_be_visible()


def test_the_page_asks_for_the_key_keeps_it_for_the_tab_only_and_follows_the_server(visit):
    with serving(lambda: hybrid.load("demo", gpu=False, threads=1, cache_disk=0), api_key="sesame") as url:
        page = visit(url)
        press(page, "Cancel")
        send(page, "Hello")
        expect(page.locator(".error")).to_contain_text("API key")
        for hint, key in (("needs a key", "wrong"), ("refused that key", "sesame")):
            expect(page.get_by_text(hint)).to_be_visible()
            page.keyboard.type(f"{key}\n")
        expect(page.locator("h1")).to_have_text("demo")
        expect(page.locator(".error")).to_have_count(0)
        page.clock.install()
        page.reload()
        press(page, "Get a reply")
        settled(page, GREETING)
        assert "sesame" not in page.evaluate("JSON.stringify(localStorage)")

        # The key's refusal comes in mid-word, and a wrong one is entered after another tab's was remembered.
        other, held = page.context.new_page(), []
        other.route("**/v1/models", lambda route: held.append(route), times=1)
        other.goto(url)
        box(other).fill("Hal")
        until(lambda: other.title() and held)[0].continue_()
        expect(other.get_by_text("Enter the key")).to_be_visible()
        expect(box(other)).to_be_focused()
        press(other, "Enter the key")
        other.evaluate("localStorage['hybrid.key'] = 'sesame'")
        other.keyboard.type("wrong\n")
        expect(other.get_by_text("refused that key")).to_be_visible()
        assert other.evaluate("localStorage['hybrid.key']") == "sesame"
        other.close()

        # Another server takes the port between two polls.
        page.route(
            "**/health", lambda route: route.fulfill(json={"status": "ok", "uptime_sec": -60}), times=1
        )
        page.route("**/v1/models", lambda route: route.fulfill(json={"data": [{"id": "other"}]}))
        page.clock.fast_forward(3000)
        expect(page.locator("h1")).to_have_text("other")
    page.clock.fast_forward(3000)
    expect(page.locator("#backend")).to_have_text("offline")


def test_the_policy_allows_nothing_but_the_servers_own_files(model):
    policy = local_client().get(model.url).headers["content-security-policy"]
    sources = {name: rest for name, *rest in map(str.split, policy.split(";"))}
    assert sources["default-src"] == sources["frame-ancestors"] == ["'none'"]
    assert sources["script-src"] == sources["connect-src"] == sources["img-src"] == ["'self'"]
