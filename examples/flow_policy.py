"""A robot's policy, trained by flow matching:  surefoot train --config configs/flow_policy.yaml"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainer import BaseTrainer, Batch, Example, Loss, Row, RowError, setting


class Normalizer(nn.Module):
    """Its statistics are buffers, so they travel in checkpoints and exports."""

    mean: Tensor
    std: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("std", torch.ones(size))

    def fit(self, values: np.ndarray) -> None:
        std = values.std(0, dtype=np.float64)
        self.mean.copy_(torch.from_numpy(values.mean(0, dtype=np.float64)))
        self.std.copy_(torch.from_numpy(np.where(std > 1e-6, std, 1)))  # A joint may never move.

    def forward(self, values: Tensor) -> Tensor:
        return (values - self.mean) / self.std

    def undo(self, values: Tensor) -> Tensor:
        return values * self.std + self.mean


def embed_time(time: Tensor, size: int) -> Tensor:
    """Sines and cosines of a time between 0 and 1."""
    angles = time[:, None] * torch.logspace(0, 2, size // 2, device=time.device)
    return torch.cat([angles.sin(), angles.cos()], -1)


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.film = nn.Linear(width, 2 * width)
        self.up = nn.Linear(width, 2 * width)
        self.down = nn.Linear(2 * width, width)

    def forward(self, states: Tensor, condition: Tensor) -> Tensor:
        scale, shift = self.film(condition).chunk(2, -1)
        return states + self.down(F.silu(self.up(self.norm(states) * (1 + scale) + shift)))


class FlowPolicy(nn.Module):
    """The velocity that carries noise, at time 0, to a chunk of normalised actions, at time 1."""

    TIME_SIZE = 32

    def __init__(self, observation_size: int, action_size: int, horizon: int, width: int, depth: int) -> None:
        super().__init__()
        self.observations = Normalizer(observation_size)
        self.actions = Normalizer(action_size)
        self.condition = nn.Sequential(nn.Linear(observation_size + self.TIME_SIZE, width), nn.SiLU())
        self.embed = nn.Linear(horizon * action_size, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(depth))
        self.head = nn.Linear(width, horizon * action_size)

    def forward(self, observation: Tensor, chunk: Tensor, time: Tensor) -> Tensor:
        condition = self.condition(torch.cat([self.observations(observation), embed_time(time, self.TIME_SIZE)], -1))
        states = self.embed(chunk.flatten(1))
        for block in self.blocks:
            states = block(states, condition)
        return self.head(states).unflatten(1, chunk.shape[1:]).float()

    def sample(self, observation: Tensor, noise: Tensor, steps: int) -> Tensor:
        """Actions in the robot's own units, by Euler's method."""
        chunk = noise
        for step in range(steps):
            chunk = chunk + self(observation, chunk, noise.new_full((len(noise),), step / steps)) / steps
        return self.actions.undo(chunk)


class PolicyTrainer(BaseTrainer):
    @dataclass
    class Task:
        observation_size: int
        action_size: int
        horizon: int = setting(8, "Actions in a chunk.", least=1)
        width: int = setting(128, "Of the hidden layers.", least=1)
        depth: int = setting(3, "Residual blocks.", least=1)
        sampling_steps: int = setting(10, "Of Euler's method, in an evaluation.", least=1)

    model: FlowPolicy

    def encode(self, row: Row) -> list[Example]:
        """A row is an episode. Each of its frames gives an example, with the actions from there on."""
        observations = read_frames(row, "observations", self.task.observation_size)
        actions = read_frames(row, "actions", self.task.action_size)
        if len(observations) != len(actions):
            raise RowError(f"the episode has {len(observations)} observations, but {len(actions)} actions.")
        return [self.make_example(each, actions[at : at + self.task.horizon]) for at, each in enumerate(observations)]

    def make_example(self, observation: np.ndarray, actions: np.ndarray) -> Example:
        """Past the episode's end the last action is repeated, and is not in the loss."""
        frames = np.arange(self.task.horizon)
        fields = {"observation": observation, "actions": actions[frames.clip(max=len(actions) - 1)]}
        return Example({**fields, "is_real": frames < len(actions)}, length=1)

    def largest_example(self) -> Example:
        """For `surefoot plan` without the data."""
        return self.make_example(
            np.zeros(self.task.observation_size), np.zeros((self.task.horizon, self.task.action_size))
        )

    def build_model(self) -> FlowPolicy:
        task = self.task
        policy = FlowPolicy(task.observation_size, task.action_size, task.horizon, task.width, task.depth)
        if hasattr(self, "train_dataloader"):  # `export` and `eval` read no training data, and load the statistics.
            if self.args.data.streaming:
                raise self.args.error("data.streaming", "leaves no data to take the statistics from. Remove it.")
            frames = list(cast(Sequence[Example], self.train_dataloader.examples))
            policy.observations.fit(np.stack([frame["observation"] for frame in frames]))
            policy.actions.fit(np.stack([frame["actions"][0] for frame in frames]))
        return policy

    def find_blocks(self, model: nn.Module) -> list[nn.Module]:
        return list(model.get_submodule("blocks").children())

    def count_targets(self, batch: Batch) -> int:
        return int(batch["is_real"].sum())

    def compute_loss(self, batch: Batch) -> Loss:
        actions, noise = self.model.actions(batch["actions"]), self.draw(torch.randn, batch["actions"].shape[1:])
        time = self.draw(torch.rand, ())
        velocity = self.model(batch["observation"], torch.lerp(noise, actions, time[:, None, None]), time)
        return Loss(((velocity - (actions - noise)).square().mean(-1) * batch["is_real"]).sum())

    def eval_step(self, batch: Batch) -> Loss:
        loss = self.compute_loss(batch)
        noise = self.draw(torch.randn, batch["actions"].shape[1:])
        sampled = self.model.sample(batch["observation"], noise, self.task.sampling_steps)
        loss.metrics["action_error"] = ((sampled - batch["actions"]).norm(dim=-1) * batch["is_real"]).sum()
        return loss

    def draw(self, distribution: Callable[..., Tensor], shape: Sequence[int]) -> Tensor:
        """Each example's own numbers, which no rank or micro-batch size changes."""
        values = [distribution(shape, generator=generator) for generator in self.example_generators()]
        return torch.stack(values).to(self.device, non_blocking=True)


def read_frames(row: Row, column: str, size: int) -> np.ndarray:
    try:
        frames = np.asarray(row[column], np.float32)
    except (ValueError, TypeError):
        raise RowError(f"{column} must be a list with a list of {size} numbers for each frame.") from None
    if frames.ndim != 2 or frames.shape[1] != size:
        raise RowError(f"{column} has the shape {frames.shape}, but `task` says that a frame has {size} numbers.")
    if not np.isfinite(frames).all():
        raise RowError(
            f"{column} has a missing or infinite number, in frame {np.argwhere(~np.isfinite(frames))[0, 0]}."
        )
    return frames
