"""A model's persistent buffers as they were when a step began, for the case that it is skipped."""

from torch import Tensor, nn

from trainer.parallel.buffers import Place, buffer_places


def persistent_buffers(model: nn.Module) -> dict[str, Place]:
    """Those that have a value, by full name."""
    return {path: place for path, place in buffer_places(model).items() if getattr(*place) is not None}


class BufferBackup:
    def __init__(self, model: nn.Module) -> None:
        self.places = list(buffer_places(model).values())
        self.values: list[Tensor | None] = []

    def save(self) -> None:
        buffers = (module._buffers[name] for module, name in self.places)
        self.values = [None if buffer is None else buffer.clone() for buffer in buffers]

    def restore(self) -> None:
        for (module, name), value in zip(self.places, self.values, strict=True):
            setattr(module, name, value)
