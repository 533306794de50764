"""A model's persistent buffers as they were when a step began, for the case that it is skipped."""

from torch import Tensor, nn


def persistent_buffers(model: nn.Module) -> dict[str, tuple[nn.Module, str]]:
    """By full name: its module and its name there. A forward pass may replace the tensor itself."""
    return {
        f"{path}.{name}".lstrip("."): (module, name)
        for path, module in model.named_modules()
        for name, _ in module.named_buffers(recurse=False)
        if name not in module._non_persistent_buffers_set
    }


class BufferBackup:
    def __init__(self, model: nn.Module) -> None:
        self.places = list(persistent_buffers(model).values())
        self.values: list[Tensor] = []

    def save(self) -> None:
        self.values = [getattr(module, name).clone() for module, name in self.places]

    def restore(self) -> None:
        for (module, name), value in zip(self.places, self.values, strict=True):
            setattr(module, name, value)
