"""Opens a model, and checks its tensors against its graph, without loading any weights."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from paddock.models.families.base.vision import PREPROCESSOR_FILES
from paddock.models.files.content import Content
from paddock.models.files.folder import open_folder
from paddock.models.files.held import HeldFile, HeldPath
from paddock.models.files.quantized.parts import join_parts
from paddock.models.files.tensors import TensorIndex, language_model
from paddock.models.model import Model
from paddock.models.pooling import Pooling, read_pooling, read_text_limit


@dataclass(frozen=True)
class Checkpoint(Model):
    """It has its small files in memory, and keeps its weight files open for as long as it lives."""

    folder: HeldPath
    content: Content

    @classmethod
    def open(
        cls, path: Path, outlines: Mapping[Path, HeldFile] | None = None, sees: bool = True
    ) -> "Checkpoint":
        """`path` is a folder or a GGUF file. `outlines` stand for its missing weights."""
        if path.is_dir():
            source = open_folder(path, outlines or {}, sees)
        else:
            from paddock.models.files.gguf.source import open_gguf  # which imports numpy

            source = open_gguf(path, outlines or {}, sees)
        config, folder = source.config, source.folder
        embedding = f"{config.embedding_name}.weight"
        # The output layer may be the only table.
        marks = embedding, f"{config.norm_name}.weight"
        stored = dict(source.tensors)
        for old, new in () if config.is_gguf else config.renamed.items():
            stored = {name.replace(old, new): tensor for name, tensor in stored.items()}
        stored = language_model(stored, marks, config.outer_tensors)
        if source.quantization:
            stored = join_parts(stored, source.quantization)
        tensors = TensorIndex(stored, folder)
        is_tied = bool(config.tie_word_embeddings) and tensors.tie(f"model.{embedding}")
        # A checkpoint may have been stripped of its tower, or of its preprocessor.
        has_tower = any(
            name.removeprefix("model.").startswith(config.outer_tensors) for name in stored
        )
        sees = (
            config.sees and has_tower and any((folder / one).exists() for one in PREPROCESSOR_FILES)
        )
        config = config.model_copy(update={"tie_word_embeddings": is_tied, "sees": sees})
        checkpoint = cls(config, tensors, "", folder, source.content)
        checkpoint._check()
        return checkpoint

    @property
    def digest(self) -> str:
        """Of all that decides its answers, in hexadecimal. The first call reads every weight."""
        return self.hash_on(())

    def hash_on(self, cpus: Collection[int]) -> str:
        """The same, on these CPUs and not the caller's."""
        return self.content.digest(cpus)

    @cached_property
    def context_length(self) -> int:
        """An encoder may have been trained on shorter texts than it has positions for."""
        most = super().context_length
        return (
            min(most, read_text_limit(self.folder) or most) if self.graph.is_bidirectional else most
        )

    @property
    def pooling(self) -> Pooling | None:
        """Read only when asked for: one that we refuse need not stop a model from generating."""
        return read_pooling(self.folder, self.config.labels)

    def _check(self) -> None:
        tensors, config = self.tensors, self.config
        tensors.find(f"model.{config.embedding_name}.weight", config.vocab_size, config.hidden_size)
        spare = config.num_nextn_predict_layers
        tensors.count_layers(f"model.{config.layers_name}.", config.num_hidden_layers, spare)
        self.check_tensors(self.graph)
