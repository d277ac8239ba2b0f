"""Start-up scripts run `create --from` again after an upgrade, when inference has improved."""

import random
import tomllib

import pandas as pd
import pytest

from tallybayes import Spec


def table():
    chance = random.Random(0)
    return pd.DataFrame(
        {
            "case": 50_000 + 4 * n + chance.randrange(4),
            "subject": " ".join(chance.sample(["pay", "card", "log", "in", "now", "why"], 4)),
            "amount": round(chance.lognormvariate(n % 2, 1.5), 2),
            "fee": f"${chance.uniform(1, 9):.2f}",
            "at": f"2026-01-{chance.randint(1, 28):02}T{chance.randrange(4 + n % 2 * 20):02}:00",
            "sent": f"{chance.randint(1, 28)}/May/24 10:{n % 60:02}",
            "age": chance.gauss(40, 9),
            "plan": chance.choice("ab"),
            "y": "AB"[n % 2],
        }
        for n in range(400)
    )


@pytest.mark.faults
@pytest.mark.parametrize("flags", [[], ["--adaptive"]])
def test_create_again_keeps_the_model(first_release, cli, real_rig, tmp_path, flags):
    rig, path = real_rig(), tmp_path / "t.csv"
    command = "create", rig.model, "--from", path, "--label", "y", "--redis", rig.url, *flags
    table().to_csv(path, index=False)
    stored = first_release.cli(*command)
    today = cli("evaluate", path, "--label", "y", "--json", *flags).json["spec"]
    assert Spec.of(tomllib.loads(today)).features.keys() != tomllib.loads(stored)["features"].keys()
    again = cli(*command)
    assert again.code == 0
    assert Spec.of(tomllib.loads(again.out)) == Spec.from_stored(tomllib.loads(stored))

    assert "features.plan is removed" in cli(*command, "--ignore", "plan").error
    table().assign(region=["N", "S"] * 200).to_csv(path, index=False)
    assert "features.region is added" in cli(*command).error
