"""One call to several models, as in `/v1/models/team,urgency/predict`. They work at once."""

import asyncio
import json
from typing import Any

from fastapi import Response

from tallybayes.client.core import RequestOptions
from tallybayes.client.several import model_names, share_out
from tallybayes.errors import TallybayesError
from tallybayes_worker.http.bodies import MAX_BODY, HttpError, reply, to_json
from tallybayes_worker.http.gateway import Entry, Front, Gateway, work_on

_MOST_BYTES = 4 * MAX_BODY  # of a body's copies, since each model gets one


async def predict(front: Front, models: str, body: bytes, options: RequestOptions) -> Response:
    """It fails only if every model does."""

    async def ask(model: str) -> tuple[int, bytes]:
        try:
            return await (await front.gateway(model)).predict(body, options)
        except TallybayesError as error:
            status, failure = _failure(error, model)
            return status, to_json(failure)

    names = _names(models, body)
    statuses, answers = zip(*await asyncio.gather(*map(ask, names)), strict=True)
    pairs = zip(map(to_json, names), answers, strict=True)
    by_name = b"{%b}" % b",".join(b"%b:%b" % pair for pair in pairs)
    if 200 in statuses:
        return reply(by_name)
    failures = json.loads(by_name)
    raise HttpError(statuses[0], failures[names[0]]["error"], models=failures)


async def send_events(front: Front, models: str, body: bytes, wait: bool) -> Response:
    """It fails if any model does, so that no caller takes rows for sent that were not."""
    names, gateways = _names(models, body), []
    for model in names:  # a misspelt name must stop the call before anything is sent
        try:
            gateways.append(await front.gateway(model))
        except TallybayesError as error:
            raise HttpError.for_model(error, model) from None
    shares = await work_on(body, lambda: _shares(gateways, body))
    sending = (_send(g, *share, wait) for g, share in zip(gateways, shares, strict=True))
    reports = dict(zip(names, await asyncio.gather(*sending), strict=True))
    for report in reports.values():
        if "error" in report:
            raise HttpError(report["http_status"], report["error"], models=reports)
    return reply(reports, 200 if wait else 202)


def _names(models: str, body: bytes) -> list[str]:
    names = model_names(models)
    if len(body) > (most := _MOST_BYTES // len(names)):
        raise HttpError(
            413, f"for {len(names)} models, the limit of a body is {most:,} bytes; send it in parts"
        )
    return names


def _shares(gateways: list[Gateway], body: bytes) -> list[tuple[list[int], list[Entry]]]:
    """For each model, its rows' positions in the body, and those rows as entries."""
    decoded = gateways[0].decode(body).rows
    rows = [decoded[at] for at in range(len(decoded))]
    shares = share_out(rows, [gateway.spec for gateway in gateways])
    return [
        (positions, gateway.entries([rows[at] for at in positions]))
        for gateway, positions in zip(gateways, shares, strict=True)
    ]


async def _send(
    gateway: Gateway, positions: list[int], entries: list[Entry], wait: bool
) -> dict[str, Any]:
    try:
        report = await gateway.send(entries, wait)
    except TallybayesError as error:
        return _failure(error, gateway.channel.store.model)[1]
    for rejection in report.get("rejected", ()):
        rejection["row"] = positions[rejection["row"]]
    return report


def _failure(error: TallybayesError, model: str) -> tuple[int, dict[str, Any]]:
    found = HttpError.for_model(error, model)
    cause = {"status": "error", "error": str(found), "http_status": found.status}
    return found.status, cause | found.details
