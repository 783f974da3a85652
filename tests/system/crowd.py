"""Asks the controllers at these addresses the same things for ever, and prints each outcome."""

import asyncio
import random
import sys

import paddock


async def answer(client, number, is_streamed=True):
    prompt = random.Random(number).choices(range(3, 400), k=20 + 10 * number)
    asked = {"seed": number, "temperature": 1, "max_tokens": 250, "ignore_eos": True, "logprobs": 0}
    if is_streamed:
        pieces = [one async for one in client.stream(prompt, **asked)]
    else:
        pieces = [await client.generate(prompt, **asked)]
    parts = [one for piece in pieces for one in piece.choices]
    scores = [(one.token_id, one.logprob) for part in parts for one in part.logprobs]
    return "".join(one.text for one in parts), [n for one in parts for n in one.token_ids], scores


async def main():
    async def ask(chance):
        while True:
            number = chance.randrange(len(expected))
            assert await answer(client, number, chance.random() < 0.8) == expected[number]
            print("same", flush=True)

    async with paddock.AsyncClient(sys.argv[1:]) as client:
        expected = [await answer(client, number) for number in range(12)]
        await asyncio.gather(*(ask(random.Random(number)) for number in range(6)))


asyncio.run(main())
