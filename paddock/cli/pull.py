"""`paddock pull`"""

import filecmp
import shutil
from pathlib import Path

import click

from paddock.affinity.notation import format_size
from paddock.contract.errors import PaddockError


@click.command()
@click.argument("model", envvar="PADDOCK_MODEL")
@click.option(
    "--revision",
    metavar="REV",
    envvar="PADDOCK_REVISION",
    help="A branch, tag or commit on the hub.",
)
@click.option("--to", "target", type=Path, metavar="DIR", help="Also copy the files there.")
def pull(model: str, revision: str | None, target: Path | None) -> None:
    """Download the files that serving MODEL needs, check them, and print where they are."""
    from paddock.models.adapters.adapter import Adapter
    from paddock.models.checkpoint import Checkpoint
    from paddock.models.files.folder import ADAPTER_WEIGHTS, is_adapter
    from paddock.models.files.hub import download as hub
    from paddock.models.files.hub.locate import find_on_disk
    from paddock.text.tokenizer import Tokenizer

    def say(line: str) -> None:
        click.echo(line, err=True)

    found = find_on_disk(model, revision) or hub.refresh(model, revision, say)
    if is_adapter(found):
        folder = found
        files = [found / name for name in (*Adapter.open(found).folder.contents, ADAPTER_WEIGHTS)]
    else:
        checkpoint = Checkpoint.open(found)
        Tokenizer(checkpoint.folder)
        folder, files = found.parent, [file.path for file in checkpoint.content.files]
        if found.is_dir():
            folder, files = found, [found / name for name in checkpoint.folder.contents] + files
            files = list(filter(Path.exists, files))  # a tokenizer may be made from another file
    if target:
        _copy(files, folder, target)
        found = target / found.relative_to(folder)
    say(f"{model} is ready: {format_size(sum(file.stat().st_size for file in files))}")
    click.echo(found)


def _copy(files: list[Path], source: Path, target: Path) -> None:
    """The files of two models in one folder would pass for one model, so none is replaced."""
    try:
        pairs = [(file, target / file.relative_to(source)) for file in files]
        for file, copy in pairs:
            if copy.exists() and not filecmp.cmp(file, copy):
                raise PaddockError(f"{copy} is there already, and differs; name an empty folder")
        for file, copy in pairs:
            if not copy.exists():
                copy.parent.mkdir(parents=True, exist_ok=True)
                partial = copy.with_name(f".{copy.name}.partial")
                shutil.copyfile(file, partial)
                partial.replace(copy)
    except OSError as error:
        raise PaddockError(f"cannot copy the model to {target}: {error.strerror}") from None
