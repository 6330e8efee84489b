"""The chat page opens `data/page.json`: Chromium's localStorage, as the page of commit 7803c09 left it."""

import json
from pathlib import Path

from playwright.sync_api import expect, sync_playwright

import hybrid
from tests.support.programs import program
from tests.support.servers import PATIENCE, serving

STORED = json.loads((Path(__file__).with_name("data") / "page.json").read_bytes())


def test_the_page_shows_the_stored_chats_and_settings():
    chats = [json.loads(value) for name, value in STORED.items() if name.startswith("hybrid.chat.")]
    assert sorted(len(chat["messages"]) for chat in chats) == [2, 4]
    path = program("chromium", "chromium-browser", "google-chrome")
    expect.set_options(timeout=1000 * PATIENCE)
    with (
        serving(lambda: hybrid.load("demo", gpu=False, threads=1, cache_disk=0)) as url,
        sync_playwright() as playwright,
    ):
        browser = playwright.chromium.launch(executable_path=path, args=["--disable-gpu", "--disable-quic"])
        items = [{"name": name, "value": value} for name, value in STORED.items()]
        page = browser.new_page(storage_state={"origins": [{"origin": url, "localStorage": items}]})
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
