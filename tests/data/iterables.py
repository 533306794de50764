"""Iterable data sets as users write them, whose item n is {"n": n}, and a model that learns from them."""

import random

import torch
from torch import nn
from torch.utils.data import IterableDataset, get_worker_info

from trainer import BaseTrainer, Loss


def of_this_worker(numbers):
    info = get_worker_info()
    return numbers[info.id :: info.num_workers] if info else numbers


class Plain(IterableDataset):
    """Knows nothing of ranks, workers or epochs, and stays at its end."""

    def __init__(self, numbers):
        self.numbers, self.at = list(numbers), 0

    def order(self):
        return self.numbers

    def __iter__(self):
        for number in self.order()[self.at :]:
            self.at += 1
            yield {"n": number}

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


class Sharded(Plain):
    """Shuffles by `set_epoch`, and divides itself among the workers."""

    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def order(self):
        return of_this_worker(random.Random(self.epoch).sample(self.numbers, len(self.numbers)))


class CountsItsEpochs(Sharded):
    """Begins again by itself, and has tensors in its state."""

    set_epoch = property()  # so that it has none

    def __iter__(self):
        yield from super().__iter__()
        self.epoch, self.at = self.epoch + 1, 0

    def state_dict(self):
        return {"place": torch.tensor([self.epoch, self.at])}

    def load_state_dict(self, state):
        self.epoch, self.at = state["place"].tolist()


class ShufflesGlobally(Plain):
    """Its state leaves out its order, which it draws from the global generator."""

    def order(self):
        return random.sample(self.numbers, len(self.numbers))


class StateInIterator(IterableDataset):
    def __init__(self, numbers):
        self.numbers = list(numbers)

    def __iter__(self):
        return Cursor(of_this_worker(self.numbers))


class Cursor(Plain):
    def __next__(self):
        if self.at == len(self.numbers):
            raise StopIteration
        self.at += 1
        return {"n": self.numbers[self.at - 1]}


def nodes(numbers):
    from torchdata.nodes import Mapper, Prefetcher, SamplerWrapper

    class Sampler:
        def set_epoch(self, epoch):
            self.epoch = epoch

        def __iter__(self):
            return iter(of_this_worker(random.Random(self.epoch).sample(numbers, len(numbers))))

    return Prefetcher(Mapper(SamplerWrapper(Sampler()), lambda number: {"n": number}), 4)


def hugging_face(numbers):
    import datasets

    return datasets.Dataset.from_dict({"n": list(numbers)}).to_iterable_dataset(num_shards=4)


def hugging_face_shuffled(numbers):
    return hugging_face(numbers).shuffle(seed=1, buffer_size=20)


class Regression(BaseTrainer):
    """`make(trainer, train)` gives its data. The target of n is its sine."""

    make = None
    dropout = 0.1

    def build_tokenizer(self):
        return None

    def build_config(self):
        return None

    def build_model(self):
        return network(self.dropout)

    def find_blocks(self, model):
        return []

    def build_dataset(self, source, train):
        return type(self).make(self, train)

    def compute_loss(self, batch):
        return Loss(summed_error(self.model, batch["n"]), predictions={"n": batch["n"]})

    def score_predictions(self, predictions):
        return {"in_order": predictions["n"].tolist() == list(range(len(predictions["n"])))}


def network(dropout):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(1, 8), nn.Dropout(dropout), nn.Tanh(), nn.Linear(8, 1))


def summed_error(model, numbers):
    return (model(numbers[:, None] / 100)[:, 0].float() - numbers.sin()).square().sum()


def regression(make, **attributes):
    return type("Regression", (Regression,), {"make": make, **attributes})
