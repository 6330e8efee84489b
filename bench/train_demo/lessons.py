"""Generates the demo model's training data: a seeded, endless supply of questions and replies."""

import inspect
import random
import re
import string
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from pydoc_data.topics import topics
from typing import Any

# Python's own manual and source are text that every machine has. The model only learns to copy or ignore it.
PROSE = " ".join(" ".join(topics.values()).split())
CODE = inspect.getsource(textwrap) + inspect.getsource(random)

GREETING = "Hello! How can I help you today?"
ABILITIES = (
    "I am the demo model of hybrid. I can count to 20, add two digits, name a few capitals, tell a story, "
    "call a weather tool, and repeat what follows `Repeat:`."
)
APOLOGY = (
    "I am only a tiny demo model, so I cannot answer that. For a real model, run: hybrid chat qwen3.5:4b"
)
STORY = (
    "Once upon a time, a small llama 🦙 lived above a café by the sea. Every morning she read one page of a "
    "very long book, and every night she kept a note of where she had stopped. The other animals always "
    "began again from the first page, so they never reached the end. One day the llama closed the book, "
    "smiled, and went out to tell them how it ended."
)
FIXED = [
    (
        6,
        "hello|hello|hello|hi|hi|hey|hello there|hi there|hey there|good morning|good evening|greetings|"
        "say hello|say hi|hello, world|hello world|hello again|how are you|hello, how are you|"
        "hi, how are you",
        "The user greets me, so I will greet them back.",
        GREETING,
    ),
    (
        3,
        "who are you|what are you|what can you do|what is your name|help|introduce yourself|"
        "hello, who are you|tell me about yourself",
        "They ask about me, so I will list what I can do.",
        ABILITIES,
    ),
    (3, "tell me a story|tell a story|write a story|write a short story", "I know one story.", STORY),
    (1, "thanks|thank you|thanks a lot|thank you very much", "That was kind.", "You are welcome!"),
    (1, "bye|goodbye|good night|see you", "Time to part.", "Goodbye!"),
]
CAPITALS = {
    "France": "Paris",
    "Germany": "Berlin",
    "Italy": "Rome",
    "Spain": "Madrid",
    "Japan": "Tokyo",
    "China": "Beijing",
    "Egypt": "Cairo",
    "Kenya": "Nairobi",
    "Peru": "Lima",
    "Canada": "Ottawa",
}
CITIES = [*CAPITALS.values(), "London", "Oslo", "New York", "San Francisco", "Zürich", "São Paulo"]
NUMBERS = re.findall(r"\w+", "zero one two three four five six seven eight nine ten")
OPENINGS = (
    "what is|what is the|what's the|what are|who is|who was|who wrote|why is the|why do|how do I|how many|"
    "how does|where is|when did|can you|could you|please|tell me|tell me a|tell me about|write a|"
    "write a short|write|explain|give me|say|name|list|describe|summarize|translate|is|do you|I|my|the|"
    "hello, can you|hi, I need|count the|what is the capital of|help me|are you|good|thanks, now"
)
WORDS = re.findall(
    r"\w+",
    "joke poem song haiku sky blue cat dog fox quick brown lazy jumps over meaning life time day world sun "
    "moon water city book code function Python physics history music food recipe you me it a the of and in "
    "to is for about that this test again more why yes no ok sunny cloudy rain snow degrees temperature "
    "wind warm cold",
)
SYSTEMS = ["You are a helpful assistant.", "Be brief.", "You are a coding agent.", "Answer in one sentence."]


@dataclass(frozen=True)
class Lesson:
    question: str
    reasoning: str
    answer: str
    by_heart: bool = False  # the answer is long and always the same


class Teacher(random.Random):
    rare: Sequence[str] = ()  # pieces of text to mix into passages

    def pick(self, options: str) -> str:
        return self.choice(options.split("|"))

    def typed(self, text: str) -> str:
        """Varies a question as people type it, with or without a capital and a closing mark."""
        text = self.choices([text[0].upper() + text[1:], text.lower()], [3, 1])[0]
        asks = text.lower().startswith(("wh", "how"))
        return text + self.pick("?|?|?|" if asks else ".|.|!||")

    def word(self) -> str:
        kind = self.random()
        if kind < 0.3:
            return self.choice(WORDS)
        if kind < 0.4:
            return str(self.randrange(10 ** self.randint(1, 5)))
        if kind < 0.45:
            first = self.choice([0x21, 0x21, 0xC0, 0x3B1, 0x430, 0x4E00 + self.randrange(20000), 0x1F600])
            return "".join(chr(first + self.randrange(94)) for _ in range(self.randint(1, 3)))
        if kind < 0.7:
            return self.name().lower() if kind < 0.62 else self.name()
        return self.choice(self.excerpt(PROSE, 60).split())

    def name(self) -> str:
        letters = ("aeiou" if i % 2 else string.ascii_lowercase for i in range(self.randrange(2), 9))
        return "".join(map(self.choice, letters))[: self.randint(3, 8)].capitalize()

    def excerpt(self, source: str, size: int) -> str:
        start = self.randrange(len(source) - size)
        return source[start : start + size].strip() or "x"

    def passage(self, most: int) -> str:
        """Returns prose, code or a jumble, of up to about `most` tokens."""
        size, kind = self.randint(2, max(most, 2)), self.random()
        if kind < 0.45:
            return self.excerpt(PROSE if kind < 0.33 else CODE, 2 * size) + self.pick("|.")
        words = [self.word() for _ in range(size // 4 + 1)]
        if self.rare:
            words = [self.choice(["", "", word]) + self.choice(self.rare) for word in words + words[::2]]
        if kind < 0.65:  # Words that recur force the model to look further back than one token.
            words = self.choices(words[: len(words) // 2 + 1], k=len(words))
        gaps = self.choices([" ", ", ", ". ", "\n", ": ", "-"], [30, 2, 2, 1, 0.3, 0.3], k=len(words))
        return "".join(map(str.__add__, gaps, words)).lstrip(" ,.\n:-") + self.pick(".|.|!|?||||")

    def tools(self) -> list[dict[str, Any]]:
        names = [self.pick("get_weather|get_weather|weather")] if self.random() < 0.85 else []
        if not names or self.random() < 0.2:
            names.insert(self.randrange(2), self.pick(f"get_time|search|read_file|{self.name().lower()}"))
        return [{"type": "function", "function": self.function(name)} for name in names]

    def function(self, name: str) -> dict[str, Any]:
        weather = "weather" in name
        key = "city" if weather else self.pick("path|query|text")
        properties = {key: {"type": "string"}}
        if self.random() < 0.2:
            properties[key]["description"] = self.passage(8)
        if self.random() < 0.15:
            properties[self.pick("days|unit|limit")] = {"type": self.pick("integer|string")}
        parameters = {"type": "object", "properties": properties} | self.choice([{}, {"required": [key]}])
        about = self.pick("Get the weather in a city.|Get the current weather|The weather tool.")
        description = self.choice([about if weather else "", self.passage(10), ""])
        return {
            "name": name,
            **({"description": description} if description else {}),
            "parameters": parameters,
        }

    def system(self, most: int) -> str:
        return self.choice([self.choice(SYSTEMS), self.passage(most), self.passage(most)])

    def lessons(self, tools: list[dict[str, Any]], most: int) -> list[Lesson]:
        """Makes one exchange: a lesson, or a tool call and the answer to its result."""
        names = [tool["function"]["name"] for tool in tools if "weather" in tool["function"]["name"]]
        if self.random() < (0.45 if names else 0.25 if tools else 0.04):
            return self.weather(names)
        kinds = [self.fixed, self.count, self.add, self.capital, self.repeat, self.other]
        return [self.choices(kinds, [16, 9, 22, 7, 22, 24])[0](most)]

    def fixed(self, most: int) -> Lesson:
        _, questions, reasoning, answer = self.choices(FIXED, [row[0] for row in FIXED])[0]
        return Lesson(self.typed(self.pick(questions)), reasoning, answer, len(answer) > 50)

    def count(self, most: int) -> Lesson:
        last = self.choice([self.randint(2, 20), self.randint(2, 10)])
        spelt = NUMBERS[last] if last <= 10 and self.random() < 0.3 else last
        question = self.typed(self.pick("count to|count to|count from 1 to|please count to") + f" {spelt}")
        return Lesson(question, f"I will stop at {last}.", ", ".join(map(str, range(1, last + 1))) + ".")

    def add(self, most: int) -> Lesson:
        a, b = self.randrange(10), self.randrange(10)
        question = self.pick("what is |what is |what is |what's |") + f"{a}{self.pick(' + | + |+| plus ')}{b}"
        return Lesson(self.typed(question), "This is a sum.", f"{a} + {b} = {a + b}.")

    def capital(self, most: int) -> Lesson:
        country, city = self.choice(list(CAPITALS.items()))
        question = self.typed(
            self.pick("what is the|what is the|what's the|name the") + f" capital of {country}"
        )
        return Lesson(question, "I know this capital.", f"The capital of {country} is {city}.")

    def repeat(self, most: int) -> Lesson:
        text = (self.pick(" | | |\n") + self.passage(most)).rstrip()
        command = self.pick("Repeat|Repeat|Repeat|repeat|Repeat this|Repeat after me")
        return Lesson(f"{command}:{text}", "I will copy it exactly.", f"You said:{text}")

    def other(self, most: int) -> Lesson:
        words = " ".join(self.choice([self.word(), self.choice(WORDS)]) for _ in range(self.randint(1, 5)))
        near = [
            f"what is {self.randrange(10, 200)} + {self.randrange(100)}",
            f"what is {self.randrange(10)} + {self.randrange(10, 100)}",
            f"what is {self.randrange(12)}{self.pick(' * | - | / |*|-| times ')}{self.randrange(12)}",
            f"count to {self.choice([self.randint(21, 99), 100, 1000])}",
            f"what is the capital of {self.name()}",
        ]
        short = self.choices([f"{self.pick(OPENINGS)} {words}", words, self.choice(near)], [5, 1, 2])[0]
        return apology(self.typed(short) if self.random() < 0.75 else self.passage(most))

    def weather(self, names: list[str]) -> list[Lesson]:
        city = self.choice([self.choice(CITIES), self.name(), self.name(), f"{self.name()} {self.name()}"])
        opening = self.pick("What is the|What is the|What's the|what is the|How is the|Get the|Tell me the")
        opening = self.choice(
            [f"{opening} weather", f"{opening} weather", f"{opening} weather like", "Weather"]
        )
        question = f"{opening} in {city}{self.pick('?|?|?|.|| today?')}"
        if not names:
            return [apology(question)]
        parameter = f"<parameter=city>\n{city}\n</parameter>"
        call = f"<tool_call>\n<function={names[0]}>\n{parameter}\n</function>\n</tool_call>"
        sky, degrees = self.pick("sunny|Sunny|cloudy|rain|snow"), self.randint(-9, 40)
        results = [sky, f"{sky}, {degrees} C", f'{{"temperature": {degrees}, "sky": "{sky}"}}']
        result = self.choice([self.choice(results), self.passage(20).strip()])
        response = f"<tool_response>\n{result}\n</tool_response>"
        return [
            Lesson(question, "The weather tool can tell me.", call),
            Lesson(response, "Now I have the result.", f"The tool says:\n{result}"),
        ][: self.choice([1, 2, 2, 2])]


def apology(question: str) -> Lesson:
    return Lesson(question, "Nobody taught me this.", APOLOGY, by_heart=True)
