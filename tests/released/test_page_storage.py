"""The chat page opens what earlier releases left in the browser's storage."""

import json
from pathlib import Path

import pytest
from playwright.sync_api import expect

import hybrid
from tests.serve.page.browsing import box, launched_browser, press, settled
from tests.support.servers import serving

# As dc662a5 made its database. The data has each file's bytes in base64.
FILL_DATABASE = """async ({ database: { name, version }, chats, files, localStorage: items }) => {
  Object.assign(localStorage, items);
  const request = indexedDB.open(name, version);
  request.onupgradeneeded = () => {
    const [ofChats, ofFiles] = ["chats", "files"].map((name) =>
      request.result.createObjectStore(name, { keyPath: "id" }));
    for (const chat of chats) ofChats.put(chat);
    for (const file of files)
      ofFiles.put({ ...file, bytes: Uint8Array.from(atob(file.bytes), (c) => c.charCodeAt(0)).buffer });
  };
  await new Promise((resolve) => (request.onsuccess = resolve));
}"""


def stored(name):
    return json.loads((Path(__file__).with_name("data") / name).read_bytes())


@pytest.fixture(scope="module")
def site():
    with (
        serving(lambda: hybrid.load("demo", gpu=False, threads=1, cache_disk=0)) as url,
        launched_browser() as browser,
    ):
        yield url, browser


def test_the_page_shows_the_local_storage_of_7803c09(site):
    (url, browser), items = site, stored("page.json")
    chats = [json.loads(value) for name, value in items.items() if name.startswith("hybrid.chat.")]
    assert sorted(len(chat["messages"]) for chat in chats) == [2, 4]
    page = browser.new_page()
    page.goto(f"{url}/health")
    page.evaluate("items => void Object.assign(localStorage, items)", items)
    page.goto(url)
    expect(page.locator("#chats a")).to_have_count(2)
    page.reload()  # what follows comes from the migrated copies
    for chat in chats:
        page.locator("#chats").get_by_text(chat["messages"][0]["content"], exact=True).click()
        for message in chat["messages"]:
            for part in filter(None, map(message.get, ("content", "reasoning", "note"))):
                expect(page.locator("#messages")).to_contain_text(part)
    expect(page.locator("#notice")).to_be_hidden()

    page.get_by_role("button", name="Settings", exact=True).last.click()
    typed = {"System prompt": "Be brief.", "Temperature": "0", "Top-k": "7", "Max tokens": "3"}
    for label, value in typed.items():
        expect(page.get_by_label(label)).to_have_value(value)
    for label, choice in {"Thinking": "Off", "Theme": "Dark"}.items():
        expect(page.get_by_label(label).locator("option:checked")).to_have_text(choice)


def test_the_page_shows_and_continues_the_database_and_drafts_of_dc662a5(site):
    url, browser = site
    page = browser.new_page()
    page.goto(f"{url}/health")
    page.evaluate(FILL_DATABASE, stored("page_database.json"))
    page.goto(url)
    page.get_by_role("link", name="Colours").click()
    settled(page, "Red.", "1, 2, 3, 4, 5.")
    expect(page.get_by_role("img", name="red.png")).to_have_attribute("width", "2")
    expect(box(page)).to_have_value("Not sent yet")
    expect(page.get_by_label("Edit message")).to_have_value("Count to 6.")
    press(page, "Cancel")
    press(page, "Previous version")
    settled(page, "Red.", "2 + 3 = 5.")
    expect(page.locator("#notice")).to_be_hidden()
    with page.expect_request("**/completions") as call:
        press(page, "Send")
    first, *_, last = call.value.post_data_json["messages"]
    assert first["content"][0]["image_url"]["url"].startswith("data:image/png;base64,iVBOR")
    assert last["content"] == "notes.txt:\n```\ncafé\n```\n\nNot sent yet"
