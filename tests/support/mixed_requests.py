"""Random requests that have every feature on, and their answers in a form that can be compared."""

from tiny_models import PROSE
from tooling import SCHEMA

from paddock.proto import inference_pb2 as api

FEATURES = [
    {"frequency_penalty": 0.7, "presence_penalty": -0.4},
    {"repetition_penalty": 1.3},
    {"min_p": 0.05, "top_k": 50, "top_p": 0.9},
    {"logit_bias": {40: 3, 41: -100}},
    {"min_tokens": 10, "stop_token_ids": [60, 61], "stop": ["the w"]},
    {"n": 3},
    {"temperature": 0},
    {"priority": -1},
    {"prompt_logprobs": 1},
]
CONSTRAINTS = [{}, {}, {"json_schema": SCHEMA}, {"regex": "([a-z]+ ){500}"}]


def mixed_requests(chance, count, longest=120):
    requests = []
    for seed in range(count):
        request = {"prompt": PROSE[: chance.choice([5, 90, 400])], "seed": seed, "logprobs": 2}
        for feature in [*chance.sample(FEATURES, chance.randint(0, 5)), chance.choice(CONSTRAINTS)]:
            request |= feature
        requests.append(request | {"max_tokens": chance.randint(10, longest)})
    return requests


def answer(client, request):
    choices, texts = {}, {}
    for reply in client.stream(**request):
        [piece] = reply.choices
        choices.setdefault(piece.index, api.Choice()).MergeFrom(piece)
        texts[piece.index] = texts.get(piece.index, "") + piece.text
    return choices, texts, reply.usage.completion_tokens
