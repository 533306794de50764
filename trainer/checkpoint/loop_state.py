"""The rest of a run in a checkpoint: its progress, its data position, its callbacks and its random generators."""

from typing import cast

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.utils._pytree import KeyPath, keystr, tree_flatten_with_path, tree_map_with_path

from trainer.aliases import StateDict
from trainer.checkpoint.contents import (
    IN_SHARDS,
    Checkpoint,
    LayoutAware,
    SplitState,
    Stateful,
    is_in_shards,
)
from trainer.checkpoint.plain import check_plain
from trainer.config import Recipe
from trainer.data import StepLoader
from trainer.data.iterable.steps import IterableSteps, Place
from trainer.data.streaming import without_offsets
from trainer.errors import UserError
from trainer.model.parallel_model import ParallelModel
from trainer.parallel.dims import ParallelDims, describe
from trainer.parallel.distributed import CpuGroup
from trainer.parallel.dtensor import assign
from trainer.rng import get_rng, seed_rank, set_rng
from trainer.state import TrainerState


class ProgressState(LayoutAware):
    def __init__(self, progress: TrainerState) -> None:
        self.progress = progress

    def state_dict(self) -> SplitState:
        return SplitState(self.progress.state_dict())

    def load_state_dict(self, own: StateDict, checkpoint: Checkpoint) -> None:
        self.progress.load_state_dict(own)
        if checkpoint.has_changed("eval", "callbacks", "train.max_steps", "train.num_epochs"):
            self.progress.finished_early = False  # Whatever ended the run may decide otherwise now.


class DataState(LayoutAware):
    """Every rank's position, since a stream's lanes are divided anew among another number of ranks.

    The state of a user's iterable data set may hold tensors, and goes into each rank's own file.
    """

    def __init__(self, loader: StepLoader, progress: TrainerState, ranks: CpuGroup) -> None:
        self.loader = loader
        self.progress = progress
        self.ranks = ranks

    def state_dict(self) -> SplitState:
        self.loader.rewind()
        position = self.loader.state_dict()
        own = position.pop("iterable", None)
        first, *others = self.ranks.all_gather_object(position)
        if own:
            check_plain(own, "the iterable data set")
        return SplitState(own, about={"data_positions": [first, *(each for each in others if each != first)]})

    def check(self, own: StateDict, checkpoint: Checkpoint) -> None:
        if not own or not isinstance(self.loader.steps, IterableSteps):
            return
        if not checkpoint.same_layout:
            layout = f"{checkpoint.about['ranks']} rank(s) with parallel: {describe(checkpoint.about['layout'])}"
            raise UserError(
                f"{checkpoint.folder} was saved on {layout}. An iterable data set has a state in each rank, so its "
                "run cannot be resumed in another layout. Start it in that one."
            )
        self.loader.steps.check_layout(cast(Place, own))

    def load_state_dict(self, own: StateDict, checkpoint: Checkpoint) -> None:
        loader = self.loader
        loader.rewind()
        positions = checkpoint.about["data_positions"]
        if has_other_examples := checkpoint.about["data_fingerprint"] != loader.fingerprint:
            positions = list(map(without_offsets, positions))
        loader.load_state_dict(positions[0] | {"iterable": own} if own else positions)
        loader.commit()
        if has_other_examples and self.progress.epoch_phase == "during" and loader.is_past_the_end():
            self.progress.epoch_phase = "after"


class CallbackStates(LayoutAware):
    """Sharded tensors, such as an average of the weights, go to the shards so that they survive a resize."""

    def __init__(self, callbacks: Stateful, model: ParallelModel) -> None:
        self.callbacks = callbacks
        self.model = model

    def state_dict(self) -> SplitState:
        tensors: dict[str, Tensor] = {}

        def move_to_shards(path: KeyPath, value: object) -> object:
            if not isinstance(value, DTensor):
                return value
            tensors[f"callbacks{keystr(path)}"] = value.detach()
            return IN_SHARDS

        states = tree_map_with_path(move_to_shards, self.callbacks.state_dict())
        for name, state in states.items():
            check_plain(state, f"the callback {name}")
        return SplitState(states, tensors)

    def load_state_dict(self, own: StateDict, checkpoint: Checkpoint) -> None:
        """A callback's tensors come back sharded like the ones it holds now, or else like a weight of their shape."""
        shards = checkpoint.shards
        current = {keystr(path): value for path, value in tree_flatten_with_path(self.callbacks.state_dict())[0]}
        with self.model.sharded() as module:
            by_shape = {parameter.shape: parameter for parameter in module.parameters()}

        def fetch(path: KeyPath, value: object) -> object:
            key = f"callbacks{keystr(path)}"
            like = current.get(keystr(path))
            if is_in_shards(value):
                tensor = shards.empty(key, like if isinstance(like, Tensor) else by_shape.get(shards.stored[key].size))
                shards.read_into({key: tensor})
                return tensor
            if isinstance(value, Tensor) and isinstance(like, DTensor):
                tensor = torch.zeros_like(like)
                assign(tensor, value)
                return tensor
            return value

        self.callbacks.load_state_dict(tree_map_with_path(fetch, own))


class RngState(LayoutAware):
    """Load it last. In another layout no rank has a state to go on from, so each is seeded anew.

    An exact run's ranks start alike, and its micro-batches leave their generators alone. So each takes rank 0's.
    """

    def __init__(self, args: Recipe, dims: ParallelDims) -> None:
        self.args = args
        self.dims = dims

    def state_dict(self) -> SplitState:
        return SplitState(get_rng())

    def load_state_dict(self, own: StateDict, checkpoint: Checkpoint) -> None:
        if checkpoint.same_layout or self.args.train.exact:
            set_rng(own)
        else:
            seed_rank(self.args.train.seed, checkpoint.about["step"], self.dims.data_rank)
