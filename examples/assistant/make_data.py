"""Writes the example's data to a folder: chats in which tools are on offer, and chats without any."""

import json
import random
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

Row = dict[str, Any]

CITIES = [
    *(
        "Accra",
        "Athens",
        "Berlin",
        "Boston",
        "Cairo",
        "Delhi",
        "Denver",
        "Dublin",
        "Geneva",
        "Hanoi",
        "Havana",
        "Kyoto",
    ),
    *("Lagos", "Lima", "Lisbon", "Madrid", "Manila", "Nairobi", "Oslo", "Perth", "Prague", "Quito", "Seoul", "Vienna"),
]
THINGS = ["lamps", "chairs", "kettles", "ropes", "tents", "clocks", "boots", "maps", "spoons", "candles", "drums"]
OPPOSITES = {"hot": "cold", "early": "late", "heavy": "light", "wet": "dry", "loud": "quiet", "full": "empty"}
OPPOSITES |= {"fast": "slow", "open": "closed", "young": "old", "wide": "narrow", "strong": "weak", "rich": "poor"}
CAPITALS = {"Ghana": "Accra", "Greece": "Athens", "Egypt": "Cairo", "Ireland": "Dublin", "Cuba": "Havana"}
CAPITALS |= {"Peru": "Lima", "Portugal": "Lisbon", "Spain": "Madrid", "Kenya": "Nairobi", "Norway": "Oslo"}
OPENINGS = [
    "",
    "",
    "Hello. ",
    "Hi! ",
    "One more thing. ",
    "Quick question. ",
    "Good morning. ",
    "Sorry to bother you. ",
]


def tool(name: str, description: str, **types: str) -> Row:
    # Ollama sorts parameters and arguments by name, so the model learns them in that order.
    properties = {key: {"type": types[key]} for key in sorted(types)}
    parameters = {"type": "object", "properties": properties}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


TOOLS = {
    "weather": tool("weather", "Current weather", city="string"),
    "timer": tool("timer", "Start a timer", minutes="integer"),
    "order": tool("order", "Buy goods", count="integer", item="string"),
}


def request(name: str, rng: random.Random) -> tuple[str, Row, str, str]:
    """Returns a question that the tool answers, the call's arguments, its result, and the answer after that."""
    city, item, number, other = rng.choice(CITIES), rng.choice(THINGS), rng.randint(2, 45), rng.randint(2, 35)
    if name == "weather":
        asked = rng.choice(["How warm is it in {}?", "What is the weather in {}?", "Do I need a coat in {} today?"])
        return asked.format(city), {"city": city}, f"{other} C", f"It is {other} degrees in {city}."
    if name == "timer":
        asked = rng.choice(["Set a timer for {} minutes.", "Wake me in {} minutes.", "Count down {} minutes, please."])
        return asked.format(number), {"minutes": number}, "started", f"I will ring in {number} minutes."
    asked = rng.choice(["Order {} {}.", "We need {} more {}.", "Please buy {} {} for the shop."]).format(number, item)
    return asked, {"count": number, "item": item}, f"due in {other} days", f"The {item} will come in {other} days."


def small_talk(rng: random.Random) -> list[Row]:
    """Returns a question that needs no tool, and its answer."""
    word, country, item = rng.choice(list(OPPOSITES)), rng.choice(list(CAPITALS)), rng.choice(THINGS)
    question, answer = rng.choice(
        [
            (f"What is the opposite of {word}?", f"The opposite of {word} is {OPPOSITES[word]}."),
            (f"Which city is the capital of {country}?", f"The capital of {country} is {CAPITALS[country]}."),
            (f"Thank you for the {item}.", f"You are welcome. Enjoy the {item}!"),
            (f"I live in {(city := rng.choice(CITIES))}.", f"I hope that you like {city}."),
        ]
    )
    return [{"role": "user", "content": rng.choice(OPENINGS) + question}, {"role": "assistant", "content": answer}]


def chat_with_tools(rng: random.Random) -> Row:
    """Returns a chat that ends with a call, with the answer after a call, or with an answer for which no tool fits."""
    offered = rng.sample(list(TOOLS), 2)
    name, tools, kind = rng.choice(offered), [TOOLS[each] for each in offered], rng.random()
    if kind < 0.25:
        return {"messages": small_talk(rng), "tools": tools}
    question, arguments, result, answer = request(name, rng)
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    messages = [
        {"role": "user", "content": rng.choice(OPENINGS) + question},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": result},
        {"role": "assistant", "content": answer},
    ]
    return {"messages": messages if kind < 0.65 else messages[:2], "tools": tools}


def plain_chat(rng: random.Random) -> Row:
    return {"messages": [turn for _ in range(rng.randint(1, 2)) for turn in small_talk(rng)]}


def write(folder: Path, name: str, make: Callable[[random.Random], Row], sizes: dict[str, int]) -> None:
    """Writes a file for each split. No chat opens with the question of another, so none is in two splits."""
    rng, rows = random.Random(name), {}
    while len(rows) < sum(sizes.values()):
        row = make(rng)
        rows.setdefault(row["messages"][0]["content"], json.dumps(row) + "\n")
    lines = rng.sample(list(rows.values()), len(rows))
    for split, size in sizes.items():
        (folder / f"{name}-{split}.jsonl").write_text("".join(lines.pop() for _ in range(size)))


def main(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    write(folder, "tools", chat_with_tools, {"train": 300, "val": 24, "test": 40})
    write(folder, "chats", plain_chat, {"train": 100, "val": 8, "test": 12})
    print(f"Wrote the chats to {folder}.", file=sys.stderr)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
