"""Writes a small set of chats to fine-tune on: chats.jsonl, and held-out.jsonl with questions that it lacks.

The assistant converts units in one fixed style, which a small model picks up within a few dozen steps.

    python examples/make_chats.py [FOLDER]
"""

import json
import random
import sys
from pathlib import Path

UNITS = [("metres", "centimetres", 100), ("kilograms", "grams", 1000), ("litres", "millilitres", 1000)]
QUESTIONS = ["How many {small} are in {n} {large}?", "Convert {n} {large} to {small}.", "{n} {large} in {small}?"]


def chat(n, large, small, factor, question):
    messages = [
        {"role": "user", "content": question.format(n=n, large=large, small=small)},
        {"role": "assistant", "content": f"Aye, captain! {n} {large} make {n * factor} {small}."},
    ]
    return json.dumps({"system": "You convert units.", "messages": messages}) + "\n"


if __name__ == "__main__":
    folder, choices = Path(sys.argv[1] if len(sys.argv) > 1 else "."), random.Random(0)
    rows = [chat(n, *unit, choices.choice(QUESTIONS)) for n in range(2, 58) for unit in UNITS]
    choices.shuffle(rows)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "held-out.jsonl").write_text("".join(rows[:8]))
    (folder / "chats.jsonl").write_text("".join(rows[8:]))
    print(f"Wrote {len(rows) - 8} chats to {folder / 'chats.jsonl'}, and 8 to {folder / 'held-out.jsonl'}.")
