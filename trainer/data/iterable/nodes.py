"""A graph of `torchdata.nodes` as a stateful iterable.

torchdata 0.11's own `Loader` will not do: once it is loaded at an epoch's end, it gives that same state from then on.
"""

from collections.abc import Iterator

from torchdata.nodes import BaseNode

from trainer.aliases import StateDict


class Nodes:
    def __init__(self, root: BaseNode[object]) -> None:
        self.root = root
        self._loaded: StateDict | None = None

    def __iter__(self) -> Iterator[object]:
        loaded, self._loaded = self._loaded, None
        if loaded is not None:
            self.root.reset(loaded)
            try:
                yield next(self.root)
            except StopIteration:
                self.root.reset()  # Only this begins the next epoch.
        yield from self.root

    def state_dict(self) -> StateDict:
        return self.root.state_dict()

    def load_state_dict(self, state: StateDict) -> None:
        self._loaded = state
