"""The trained model in a checkpoint. Frozen pretrained weights are stored as a digest, and come from their source."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from torch import Tensor, nn

from trainer.aliases import StateDict
from trainer.checkpoint.changes import START_ANEW
from trainer.checkpoint.contents import Checkpoint, LayoutAware, SplitState
from trainer.checkpoint.lineage import read_lineage
from trainer.checkpoint.plain import check_plain
from trainer.checkpoint.provenance import Provenance
from trainer.checkpoint.sources import check_sources
from trainer.errors import UserError
from trainer.model.parallel_model import ParallelModel
from trainer.model.quantize import dense_name
from trainer.parallel.buffers import buffer_places, keeping_buffers
from trainer.parallel.dtensor import to_local

AVERAGE = "ema."


class ModelState(LayoutAware):
    """Parameters go to the shards, and buffers to each rank's file."""

    def __init__(self, model: ParallelModel) -> None:
        self.model = model

    def state_dict(self) -> SplitState:
        model = self.model
        model.refuse_while_averaged()
        model.weights.refuse_missing()
        with model.sharded() as module:
            unchanged = model.weights.still_as_loaded() - model.unfreezing.thawed
            referenced = set.intersection(*model.dims.world.all_gather_object(unchanged))
            parameters = dict(module.named_parameters(remove_duplicate=False))
            buffers = {name: value for name, value in module.state_dict().items() if name not in parameters}
            tensors = _stored_parameters(module, referenced)
        check_plain(buffers, "the model")
        names = sorted(map(dense_name, referenced))  # They may be opened on the dense base too.
        frozen = {"sources": model.weights.sources, "sha256": model.digest, "names": names}
        needs_source = referenced or (model.lora and model.weights.referenced)
        about = {"frozen": frozen if needs_source else None, "requires_grad": dict(model.unfreezing.changes)}
        return SplitState(buffers, tensors, about)

    def load_state_dict(self, own: StateDict, checkpoint: Checkpoint) -> None:
        self.model.refuse_while_averaged()
        folder, frozen = checkpoint.folder, checkpoint.about["frozen"]
        named = set(frozen["names"] if frozen else ())
        initial, unfreezing = self.model.weights, self.model.unfreezing
        with self.model.sharded() as module:
            held = {dense_name(name): name for name, _ in module.named_parameters()}
            referenced = {held.get(name, name) for name in named}
            unfreezing.begin_run()
            thawed = unfreezing.thawed
            self.model.restore_trainable(checkpoint.about.get("requires_grad", {}))
            if stale := referenced - (initial.still_as_loaded() - thawed):
                initial.reload([weight for name, weight in module.named_parameters() if name in stale])
                if changed := referenced - initial.still_as_loaded():
                    problem = f"does not hold {min(changed)}, which was frozen then and has been changed since"
                    raise UserError(f"{folder} {problem}.")
            wanted = _stored_parameters(module, referenced)
            _check_shapes(wanted, checkpoint)
            checkpoint.shards.read_into(wanted)
            initial.missing = set()
            _fit_buffers(module, own)
            if unexpected := module.load_state_dict(own, strict=False).unexpected_keys:
                raise UserError(f"{folder} is of another model: it has the buffer {unexpected[0]}. {START_ANEW}")
            unfreezing.repeat_set_up()


class AverageState(LayoutAware):
    """A run that turns `ema` on at a resume starts its average there, and one that turns it off drops it."""

    def __init__(self, model: ParallelModel) -> None:
        self.model = model

    def state_dict(self) -> SplitState:
        return SplitState(tensors={AVERAGE + name: value for name, value in self.model.average.values.items()})

    def load_state_dict(self, own: StateDict, checkpoint: Checkpoint) -> None:
        self.model.average.values = {}
        weights = _averaged_weights(self.model, checkpoint)
        if tensors := {key: checkpoint.shards.empty(key, weight) for key, weight in weights.items()}:
            checkpoint.shards.read_into(tensors)
            self.model.average.values = {key.removeprefix(AVERAGE): value for key, value in tensors.items()}


def load_weights(provenance: Provenance, folder: Path) -> None:
    """Only the model, and what an export of it says about the run. With `ema`, the averages become the weights."""
    checkpoint = Checkpoint(folder, provenance.model.dims, as_rank_0=True)
    check_sources(provenance, checkpoint.about, folder)
    ModelState(provenance.model).load_state_dict(checkpoint.own["buffers"], checkpoint)
    provenance.model.average.values = {}
    if averaged := _averaged_weights(provenance.model, checkpoint):
        checkpoint.shards.read_into(averaged)
    provenance.state.load_state_dict(checkpoint.own["state"])
    provenance.lineage = read_lineage(folder)[0]
    provenance.data_fingerprint = checkpoint.about["data_fingerprint"]


@contextmanager
def borrowed_weights(provenance: Provenance, folder: Path) -> Iterator[None]:
    """The model and the step count are the checkpoint's, while their own values wait in host memory."""
    model = provenance.model
    state = provenance.state.state_dict()
    lineage, data_fingerprint, averages = provenance.lineage, provenance.data_fingerprint, model.average.values
    missing = model.weights.missing
    with model.sharded() as module:
        waiting = [to_local(weight.detach()).to("cpu", copy=True) for weight in module.parameters()]
        changes = dict(model.unfreezing.changes)
    try:
        with keeping_buffers(list(buffer_places(module).values())):
            model.dims.world.run_on_all_ranks(lambda: load_weights(provenance, folder))
            yield
    finally:
        with model.sharded():
            model.restore_trainable(changes)
            for weight, value in zip(module.parameters(), waiting, strict=True):
                to_local(weight.detach()).copy_(value)
        model.weights.missing = missing
        provenance.state.load_state_dict(state)
        provenance.lineage, provenance.data_fingerprint, model.average.values = lineage, data_fingerprint, averages


def _averaged_weights(model: ParallelModel, checkpoint: Checkpoint) -> dict[str, Tensor]:
    """The weights whose averages the checkpoint has and the recipe wants, by the keys of those."""
    with model.sharded() as module:
        weights = {AVERAGE + name: weight.detach() for name, weight in module.named_parameters()}
    return {
        key: weight for key, weight in weights.items() if model.args.ema.enabled and key in checkpoint.shards.stored
    }


def _fit_buffers(module: nn.Module, stored: StateDict) -> None:
    """A forward pass may have made a buffer, or resized it."""
    device = next(module.parameters()).device
    for path, (owner, name) in buffer_places(module).items():
        buffer, value = owner._buffers[name], stored.get(path)
        if value is not None and (buffer is None or buffer.shape != value.shape):
            owner._buffers[name] = value.to(device, copy=True)


def _stored_parameters(module: nn.Module, referenced: set[str]) -> dict[str, Tensor]:
    return {f"model.{name}": each.detach() for name, each in module.named_parameters() if name not in referenced}


def _check_shapes(wanted: dict[str, Tensor], checkpoint: Checkpoint) -> None:
    """DCP ignores a stored tensor that nobody asks for."""
    stored = {key: tuple(entry.size) for key, entry in checkpoint.shards.stored.items() if key.startswith("model.")}
    for key in {**wanted, **stored}:
        here = tuple(wanted[key].shape) if key in wanted else "absent"
        there = stored.get(key, "absent")
        if here != there:
            problem = f"{key.removeprefix('model.')} is {there} there and {here} here"
            raise UserError(f"{checkpoint.folder} is of another model: {problem}. {START_ANEW}")
