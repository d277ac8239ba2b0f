"""Small tables and generated rows."""

import random

from tallybayes import Spec

# Ross Quinlan's teaching example.
WEATHER = [
    ("Sunny", 85, 85, "Weak", "No"),
    ("Sunny", 80, 90, "Strong", "No"),
    ("Overcast", 83, 86, "Weak", "Yes"),
    ("Rain", 70, 96, "Weak", "Yes"),
    ("Rain", 68, 80, "Weak", "Yes"),
    ("Rain", 65, 70, "Strong", "No"),
    ("Overcast", 64, 65, "Strong", "Yes"),
    ("Sunny", 72, 95, "Weak", "No"),
    ("Sunny", 69, 70, "Weak", "Yes"),
    ("Rain", 75, 80, "Weak", "Yes"),
    ("Sunny", 75, 70, "Strong", "Yes"),
    ("Overcast", 72, 90, "Strong", "Yes"),
    ("Overcast", 81, 75, "Weak", "Yes"),
    ("Rain", 71, 91, "Strong", "No"),
]
PLAY = Spec.of(
    {
        "label": "play",
        "features": {
            "outlook": "categorical",
            "temperature": "gaussian",
            "humidity": "gaussian",
            "wind": "categorical",
        },
    }
)
QUESTION = ("Sunny", 66, 90, "Strong")

MULTINOMIAL = {"kind": "text", "model": "multinomial"}
COLOR = {"features": {"color": "categorical"}}
T = [{"color": "red", "y": "A"}] * 3 + [{"color": "blue", "y": "B"}]

KINDS = {
    "categorical": "categorical",
    "gaussian": "gaussian",
    "binned": {"kind": "binned", "edges": [-1, 0.5, 2]},
    "multinomial": {"kind": "text", "model": "multinomial", "ngrams": 2},
    "bernoulli": {"kind": "text", "model": "bernoulli"},
    "complement": {"kind": "text", "model": "complement"},
}
MIXED = Spec.of({"label": "y", "features": KINDS})
# Kinds that count a missing value. Their names say what values they get.
COUNTING_MISSING = {
    "filled": "filled",
    "categorical or none": {"kind": "categorical", "count_missing": True},
    "binned or none": {"kind": "binned", "edges": [0, 1], "count_missing": True},
}
WITH_MISSING = Spec.of({"label": "y", "features": KINDS | COUNTING_MISSING})
# KINDS are those that the first release reads too.
ALL_KINDS = KINDS | {
    "datetime": {"kind": "datetime", "timezone": "America/New_York"},
    "weighted": {"kind": "text", "model": "weighted"},
    "vector": {"kind": "vector", "dimensions": 32},
}


def mixed_rows(count, seed=0, missing=0.1, classes=3, kinds=KINDS):
    """Rows with a feature of each kind, where new values and classes keep turning up."""
    chance, rows = random.Random(seed), []
    for n in range(count):
        y = chance.randrange(min(classes, 2 + n // 15))
        row = {
            name: _value(chance, name.split()[0], y) for name in kinds if chance.random() >= missing
        }
        rows.append((row or {"categorical": "v0"}) | {"y": f"C{y}"})
    return rows


def _value(chance, kind, y):
    def word():
        return f"v{y + int(chance.expovariate(0.3))}"

    if kind == "datetime":
        return f"2026-03-{chance.randint(1, 14):02}T{(4 * y + chance.randrange(12)) % 24:02}:30Z"
    if kind == "vector":
        return [round(chance.gauss(at % 3 == y % 3, 0.7), 3) for at in range(32)]
    if kind in ("gaussian", "binned"):
        return round(chance.gauss(y, 1.5), 3)
    return (
        word() if kind == "categorical" else " ".join(word() for _ in range(chance.randint(1, 5)))
    )


def overlapping(count, seed=0, share=0.5, gap=1.5):
    """Two classes that a number tells apart in part. Its copy makes naive Bayes overconfident."""
    chance = random.Random(seed)
    labels = [chance.random() < share for _ in range(count)]
    return [{"x": (x := chance.gauss(gap * y, 1)), "copy": x, "y": "AB"[y]} for y in labels]


def tagged_rows(count, seed=0, kinds=ALL_KINDS):
    """Mixed rows with the tag of their class, but for C0, and now and then a random tag."""
    chance = random.Random(seed)
    return [
        row | {"y": [row["y"]] * (row["y"] != "C0") + ["odd"] * (chance.random() < 0.2)}
        for row in mixed_rows(count, seed, kinds=kinds)
    ]


def tagged_texts(count, tags=12, seed=0):
    """Each of up to three tags mostly brings a word, which also turns up by chance."""
    chance, rows = random.Random(seed), []
    for _ in range(count):
        chosen = chance.sample(range(tags), chance.randrange(4))
        words = [tag for tag in chosen if chance.random() < 0.9]
        words += [chance.randrange(40 * tags) for _ in range(6)]
        rows.append({"text": " ".join(f"w{w}" for w in words), "y": [f"t{t}" for t in chosen]})
    return rows


TAGS = Spec.of({"label": "y", "multilabel": True, "features": {"text": "text"}})
