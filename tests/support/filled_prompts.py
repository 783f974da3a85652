"""Prompts with images or embeddings, for an engine in the test's own process."""

import tokenizers
from engines import make_request, run

from paddock.controller.requests.inputs.inserts import image_content, with_images
from paddock.models.checkpoint import Checkpoint
from paddock.models.files.small_files import read_text
from paddock.models.images.decoding import measure


def image_prompt(model, text, files, edge=None):
    """Each image goes where the text has `<image>`."""
    checkpoint = Checkpoint.open(model)
    tiler = checkpoint.config.tiler(checkpoint.folder)
    tokenizer = tokenizers.Tokenizer.from_str(read_text(checkpoint.folder / "tokenizer.json"))
    edge = edge or tiler.edges[-1]
    spelt, tiles = zip(*(tiler.spell(measure(file), edge) for file in files), strict=True)
    tokens = tokenizer.encode(text.replace("<image>", "{}").format(*spelt)).ids
    contents = [image_content(file, edge) for file in files]
    return with_images(tokens, tokenizer.token_to_id(tiler.placeholder), contents, tiles)


def answer(engine, prompts, max_tokens=12, **more):
    """The outcomes in order, and the number of preemptions."""
    requests = [
        make_request(
            n, one.tokens, max_tokens, temperature=1, logprobs=3, inserts=one.inserts, **more
        )
        for n, one in enumerate(prompts)
    ]
    contents = {content.digest: content for prompt in prompts for content in prompt.contents}
    outcomes, preemptions = run(engine, requests, contents=contents)
    return [outcomes[n] for n in range(len(prompts))], preemptions
