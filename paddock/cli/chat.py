"""`paddock chat`"""

import contextlib
import re
import sys
from collections.abc import Callable, Generator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import click

from paddock.cli.options import command as options
from paddock.cli.options.connection import Connection, connects
from paddock.clients.media import image_fields
from paddock.contract.errors import RequestError

if TYPE_CHECKING:
    from paddock.proto.inference_pb2 import GenerateResponse

Messages = list[dict[str, Any]]
Part = dict[str, Any]
Ask = Callable[[Messages], Generator["GenerateResponse", None, None]]

# A model's text must not be able to steer the terminal.
_CONTROL_CHARACTERS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")


@click.command()
@click.argument("prompt", nargs=-1)
@click.option("--model", metavar="NAME", help="Which to ask, if the server has several that chat.")
@click.option("--system", metavar="TEXT", help="A system message.")
@click.option(
    "--image", "images", metavar="FILE", multiple=True, help="An image to ask about. Repeatable."
)
@click.option("--detail", type=click.Choice(["low", "high"]), help="low is coarser and faster.")
@click.option("--max-tokens", type=options.COUNT, metavar="N", help="The longest answer.")
@click.option("--temperature", type=float, help="0 is greedy. [default: the model's]")
@click.option("--seed", type=int, help="Makes the answer repeatable.")
@connects
def chat(
    prompt: tuple[str, ...],
    system: str | None,
    images: tuple[str, ...],
    detail: str | None,
    connection: Connection,
    **sampling: Any,
) -> None:
    """Stream the answer to PROMPT. Without one, hold a conversation; `-` reads standard input."""
    history = [_message("system", system)] if system else []
    read = partial(_image, detail=detail)
    shown = list(map(read, images))
    with connection.client() as client:
        ask = partial(client.stream, **sampling)
        if prompt:
            text = _read_standard_input() if prompt == ("-",) else " ".join(prompt)
            _answer(ask, [*history, _message("user", text, shown)])
        else:
            names = [one.id for one in client.models(timeout=10)]
            name = sampling["model"] or (names[0] if len(names) == 1 else "the server's chat model")
            _converse(ask, history, name, shown, read)


def _read_standard_input() -> str:
    return sys.stdin.buffer.read().decode("utf-8-sig", errors="replace")


def _image(name: str, detail: str | None) -> Part:
    """Read once, so that later turns send what the first one did."""
    fields = image_fields(name)
    return {"image": fields.get("data", name), "detail": detail}


def _message(role: str, text: str, images: Sequence[Part] = ()) -> dict[str, Any]:
    # Bytes that were not UTF-8 arrive as lone surrogates, which cannot be sent.
    text = re.sub("[\ud800-\udfff]", "\ufffd", text)
    return {"role": role, "content": [*images, text] if images else text}


def _answer(ask: Ask, messages: Messages) -> str:
    text, is_thinking = "", False
    try:
        with contextlib.closing(ask(messages)) as stream:
            for response in stream:
                piece, thought = response.choices[0].text, response.choices[0].reasoning
                if sys.stdout.isatty() and (thought or (is_thinking and piece)):
                    is_thinking = bool(thought)
                    click.secho(_CONTROL_CHARACTERS.sub("", thought) or "\n\n", nl=False, dim=True)
                text += piece
                shown = _CONTROL_CHARACTERS.sub("", piece) if sys.stdout.isatty() else piece
                print(shown, end="", flush=True)
    finally:
        if text:
            print()
    return text


def _converse(
    ask: Ask, opening: Messages, model: str, images: list[Part], read: Callable[[str], Part]
) -> None:
    """`images` go with the next question."""
    interactive = sys.stdin.isatty()
    if interactive:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  (gives input() its line editing)
        print(
            f"Talking to {model}. /image FILE shows it an image; /clear starts again; "
            "/exit or Ctrl-D leaves."
        )
    history = list(opening)
    while True:
        try:
            line = input("> " if interactive else "").strip().removeprefix("\ufeff")
        except EOFError:
            return print(end="\n" if interactive else "")
        if line in ("/exit", "/quit"):
            return None
        if line == "/clear":
            history, images = list(opening), []
        elif line:
            try:
                if line.startswith("/image "):
                    images.append(read(line.removeprefix("/image ").strip(" '\"")))
                    continue
                asked, images = [*history, _message("user", line, images)], []
                history = [*asked, _message("assistant", _answer(ask, asked))]
            except (KeyboardInterrupt, RequestError) as error:
                if not interactive:
                    raise
                click.echo(str(error) or "(interrupted)", err=True)
