"""What identifies a model's source weights. On a resume, a rank reads for that no more than the parts that it holds."""

import hashlib
from collections.abc import Sequence

import torch
from torch import Tensor

from trainer.errors import UserError
from trainer.model.part import Part
from trainer.parallel.dtensor import count_shards, own_part


class SourceDigests:
    """`frozen` and `fingerprint` cover all ranks' parts, so a resume takes them from its checkpoint where it can."""

    def __init__(self, parts: Sequence[Part], is_lazy: bool) -> None:
        """Unless `is_lazy`, `frozen` is worked out as the weights are loaded."""
        self.parts = [part for part in parts if part.source]
        self._own = hashlib.sha256()
        self._whole = None if is_lazy else self._own
        self._is_divided = False
        self._names: set[tuple[Part, str]] = set()
        self._stamps: dict[Part, str] = {}
        self._frozen: str | None = None
        self._fingerprint: str | None = None

    def add_frozen(self, part: Part, name: str, value: Tensor) -> None:
        """`value` is whole and as stored."""
        self._names.add((part, name))
        tensor = part.tensor(name)
        if count_shards(tensor) == 1 or part.packing(name):  # Quantizing has read all of it.
            own = value
        else:
            own = own_part(tensor, value).clone(memory_format=torch.contiguous_format)
            if self._whole is self._own:
                self._whole = self._own.copy()
            self._is_divided = True
        self._own.update(_as_bytes(own))
        if self._whole is not None and self._whole is not self._own:
            self._whole.update(_as_bytes(value))

    def note_files(self) -> None:
        """Before the weights are read."""
        self._stamps = {part: part.stamp() for part in self.parts}

    @property
    def frozen(self) -> str:
        """Of every byte of the frozen pretrained weights."""
        if self._frozen is None:
            known = self._whole if self._is_divided else self._own
            self._frozen = known.hexdigest() if known else self._read_frozen()
        return self._frozen

    @property
    def fingerprint(self) -> str | None:
        """Of a sample of each of the source's weights, wherever they lie. None if there is no source."""
        if self._fingerprint is None and self.parts:
            samples = [part.fingerprint or self._unchanged(part).take_fingerprint() for part in self.parts]
            self._fingerprint = hashlib.sha256("".join(samples).encode()).hexdigest()
        return self._fingerprint

    def evidence(self) -> dict[str, str]:
        """For `frozen` and for `fingerprint`: what this rank knows at no cost, and shows that it has not changed."""
        stamps = hashlib.sha256("".join(self._stamps.values()).encode())
        return {"frozen": self._own.hexdigest(), "fingerprint": stamps.hexdigest()}

    def adopt(self, frozen: str | None, fingerprint: str | None) -> None:
        """Values from a checkpoint in which every rank has the same `evidence` for them as now."""
        self._frozen = self._frozen or frozen
        self._fingerprint = self._fingerprint or fingerprint

    def _read_frozen(self) -> str:
        digest = hashlib.sha256()
        for part in self.parts:
            for name, value in self._unchanged(part).read_again():
                if (part, name) in self._names:
                    digest.update(_as_bytes(value))
        return digest.hexdigest()

    def _unchanged(self, part: Part) -> Part:
        if part.stamp() != self._stamps[part]:
            raise UserError(f"{part.name} has changed since its weights were loaded. Start the run again.")
        return part


def _as_bytes(value: Tensor) -> memoryview:
    return value.contiguous().flatten().view(torch.uint8).numpy().data
