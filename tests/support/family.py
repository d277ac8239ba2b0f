"""Rows for a parent and for a customer that names its classes otherwise."""

import random

from tallybayes import Spec

TOPICS = ["billing", "login", "refund", "shipping", "spam"]
PARENT = Spec.of({"label": "topic", "features": {"text": "text", "plan": "categorical"}})
CHILD = Spec.of({"label": "y", "features": {"text": "text"}})
# The customer renames one class, merges two, lacks one, and adds one.
OURS = {"billing": "money", "refund": "money", "login": "access", "spam": "spam", "legal": "legal"}


def ticket(chance, topic):
    words = [f"{topic}{chance.randrange(40)}" for _ in range(2)]
    words += [f"{chance.choice(TOPICS)}{chance.randrange(40)}", "please"]
    digest = ["".join(random.Random(word).choices("abcdefghijklmnop", k=5)) for word in words]
    return {"text": " ".join(digest), "plan": chance.choice(["free", topic[0]])}


def parent_rows(count=600, seed=0):
    chance = random.Random(seed)
    return [ticket(chance, topic) | {"topic": topic} for topic in chance.choices(TOPICS, k=count)]


def customer_rows(count, seed=1):
    chance = random.Random(seed)
    return [
        ticket(chance, topic) | {"y": OURS[topic]} for topic in chance.choices([*OURS], k=count)
    ]


def unlabelled(rows):
    return [{name: value for name, value in row.items() if name != "y"} for row in rows]
