"""`AsyncClient` from a plain test."""

import asyncio

from tallybayes import AsyncClient


def using(url, model, use, **options):
    async def main():
        async with AsyncClient(url, model, **options) as client:
            return await use(client)

    return asyncio.run(main())
