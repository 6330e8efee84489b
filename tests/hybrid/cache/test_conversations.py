"""What a user sees: little is read beyond what is new, through a real session and real processes."""

import json
import random
import subprocess
import sys
import threading

import pytest

import hybrid
from hybrid.cache import disk_info, write_back
from hybrid.cache.prefix_cache import ONE_OFF
from hybrid.events import Progress
from hybrid.request import Request
from tests.support.cache import eventually
from tests.support.servers import launched, local_client
from tests.support.spies import rows_in, runner_of, scheduler_of, spy_on_passes, until_idle

SLACK = 64
SENTENCE = "the rain in a small town fell on every roof and then it went out to sea"
CITY = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "get_weather", "parameters": CITY}}]


def prose(seed, words):
    return f"{seed}: " + " ".join(random.Random(seed).choices(SENTENCE.split(), k=words))


def user(content):
    return {"role": "user", "content": content}


def conversation(name="main", turns=8):
    chat = [{"role": "system", "content": prose(name, 50)}]
    for turn in range(turns):
        chat += [user(prose(f"q{turn}", 20)), {"role": "assistant", "content": prose(f"a{turn}", 20)}]
    return chat[:-1]


class Client:
    def __init__(self, session):
        self.session, self.options = session, {"max_tokens": 8, "temperature": 0}

    def ask(self, chat, **options):
        return self.session.chat(chat, **self.options | options)

    def prompt(self, chat):
        known = {name: value for name, value in self.options.items() if name in ("tools", "thinking")}
        return self.session.prepare(Request(messages=chat, **known)).prompt

    def again(self, chat, new):
        """The reply, and how many tokens it read before those of the last `new` messages and the header."""
        reply, prompt = self.ask(chat), self.prompt(chat)
        return reply, (prompt.boundaries[-1 - new] if new else len(prompt.tokens)) - reply.cached_tokens

    def settle(self):
        until_idle(self.session)


@pytest.fixture(params=["plain template", "Qwen's template"])
def model(request):
    return str(request.getfixturevalue("model_path")) if request.param == "plain template" else "demo"


@pytest.fixture
def client(model):
    with hybrid.load(model, threads=1, cache_disk=0, context_length=8192) as session:
        yield Client(session)


def test_a_cold_chat_can_be_regenerated_edited_anywhere_and_begun_anew(client):
    chat = conversation()
    first = client.ask(chat)
    reply, extra = client.again(chat, 0)
    assert first.cached_tokens == 0 and extra <= 24
    assert reply.choices[0].tokens == first.choices[0].tokens
    for turn in (5, 2, 8, 1):
        assert client.again([*chat[: 2 * turn - 1], user(prose("edit", 10))], 1)[1] <= SLACK
    assert client.again(chat[:8], 0)[1] <= SLACK


def test_a_new_chat_shares_the_system_prompt_and_tools(client, model):
    client.options["tools"] = TOOLS if model == "demo" else ()
    chat = conversation(turns=2)
    client.ask(chat)
    assert client.again([chat[0], user("Something else")], 1)[1] <= SLACK


@pytest.mark.parametrize("thinking", [False, True])
@pytest.mark.parametrize("idle", [False, True])
def test_the_next_turn_reads_at_most_the_reply_and_after_a_pause_not_even_that(client, thinking, idle):
    client.options |= {"thinking": thinking, "max_tokens": 100, "ignore_eos": True}
    chat = conversation(turns=2)
    reply = client.ask(chat)
    for turn in range(2):
        if idle:
            client.settle()
        chat += [reply.choices[0].message(), user(prose(turn, 10))]
        reply, extra = client.again(chat, 1 if idle else 2)
        assert extra <= (0 if idle else SLACK)


def test_a_tool_result_follows_on_from_the_call():
    with hybrid.load("demo", threads=1, cache_disk=0) as session:
        client = Client(session)
        client.options |= {"tools": TOOLS, "max_tokens": 200}
        chat = [user("What is the weather in Paris?")]
        (choice,) = client.ask(chat).choices
        assert choice.tool_calls
        client.settle()
        reply, extra = client.again([*chat, choice.message(), {"role": "tool", "content": "sunny"}], 1)
        assert extra <= 0 and reply.text == "The tool says:\nsunny"


def test_an_agent_its_sub_agents_and_title_requests_take_turns(client):
    chats = [conversation(name, turns=2) for name in ("agent", "helper", "other helper")]
    for turn in range(3):
        for chat in chats:
            reply, extra = client.again(chat, 2)
            assert extra <= SLACK or turn == 0
            chat += [reply.choices[0].message(), user(prose(turn, 10))]
        client.ask([user("Give this a title: " + prose(turn, 30))])


def test_a_retry_resumes_where_the_prefill_was_left(client):
    chat, cancel = [user(prose("long", 900))], threading.Event()
    for event in client.ask(chat, stream=True, cancel=cancel):
        if isinstance(event, Progress) and event.read > 600:
            cancel.set()
            left = event
    client.ask([user("Meanwhile")])
    assert left.read - SLACK <= client.ask(chat).cached_tokens <= left.read < left.total


def test_a_reply_that_tokenises_differently_costs_only_itself(model_path):
    with hybrid.load(model_path, threads=1, cache_disk=0) as session:
        client, letters = Client(session), [session.tokenizer.encode(letter)[0] for letter in "in"]
        chat = conversation(turns=2)
        (choice,) = client.ask(
            chat, max_tokens=100, temperature=5, seed=1, logit_bias=dict.fromkeys(letters, 100)
        ).choices
        assert len(session.tokenizer.encode(choice.text)) < len(choice.tokens)
        chat += [choice.message(), user("Go on")]
        client.options["logprobs"] = 1
        cached, extra = client.again(chat, 2)
    with hybrid.load(model_path, threads=1, cache_disk=0) as client.session:
        assert extra <= 0 and cached.choices[0].tokens == client.ask(chat).choices[0].tokens


def test_a_long_reply_has_checkpoints_inside_it(model_path):
    with hybrid.load(model_path, threads=1, cache_disk=0) as session:
        prompt = [5] * 1000
        reply = session.generate(prompt, max_tokens=100, ignore_eos=True, temperature=0).token_ids
        assert 1024 <= session.generate([*prompt, *reply[:80]], max_tokens=1).cached_tokens < 1024 + 16


def test_a_reply_that_the_template_rewrites_is_saved_only_as_rewritten(folder, monkeypatch):
    monkeypatch.setattr(write_back, "REPLY_SECONDS", 1000)
    with hybrid.load("demo", threads=1) as session:
        client, chat = (
            Client(session),
            [{"role": "system", "content": prose("long", 400)}, user("Tell me a story.")],
        )
        reply = client.ask(chat, max_tokens=100, ignore_eos=True)
        client.settle()
        *_, header, following, _ = client.prompt([*chat, reply.message(), user("Hello")]).boundaries
    saved = {int(path.name.split("-")[1]) for path in folder.glob("*.state")}
    assert {at for at in saved if at > header} == {following}


def test_with_the_cache_off_nothing_is_prefilled_in_idle_time():
    with hybrid.load("demo", threads=1, cache_ram=0, cache_disk=0) as session:
        session.chat("Hello")
        assert scheduler_of(session).slots[0].next_turn is None


def test_several_choices_read_the_prompt_once(client, monkeypatch):
    monkeypatch.setattr(scheduler_of(client.session).drafting, "_most", 0)
    passes = spy_on_passes(monkeypatch, runner_of(client.session))
    reply = client.session.generate(prose("n", 100), n=4, max_tokens=4, ignore_eos=True)
    assert len(reply.choices) == 4 and reply.prompt_tokens <= rows_in(passes) <= reply.prompt_tokens + 4 * 4


def test_a_conversation_survives_kill_9(model_path, folder):
    chat = conversation(turns=16)  # long enough to be written without a pause

    def ask(url):
        body = {"messages": chat, "max_tokens": 4, "temperature": 0, "logprobs": True}
        with local_client() as http:
            reply = http.post(f"{url}/v1/chat/completions", json=body).json()
        usage = reply["usage"]
        return usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"], reply["choices"]

    with launched(model_path) as (url, process):
        total, cached, first = ask(url)
        eventually(lambda: any(int(p.name.split("-")[1]) > total - SLACK for p in folder.glob("*.state")))
        process.kill()
        process.wait()
    with launched(model_path) as (url, _):
        _, resumed, second = ask(url)
    assert cached == 0 and total >= ONE_OFF and total - resumed <= SLACK and first == second


def test_a_second_run_with_another_question_does_not_read_the_file_again(model_path, tmp_path):
    (tmp_path / "long.txt").write_text(prose("file", 400))

    def run(question):
        command = [sys.executable, "-m", "hybrid", "run", model_path, question, "-i", tmp_path / "long.txt"]
        done = subprocess.run(
            [*command, "-n", "2", "--threads", "1", "--json"], capture_output=True, check=True
        )
        return json.loads(done.stdout)

    assert run("What is this about, in one short line?")["cached_tokens"] == 0 < disk_info()["checkpoints"]
    second = run("Who wrote it?")
    assert second["prompt_tokens"] - second["cached_tokens"] <= SLACK + len("Who wrote it?")
