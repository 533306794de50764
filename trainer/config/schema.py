"""Every key of a recipe, with its type, default and meaning."""

from dataclasses import dataclass, field
from typing import Any, Literal

from trainer.config.data import DataConfig
from trainer.config.monitors import (
    MemoryMonitorConfig,
    MlflowConfig,
    MoeMonitorConfig,
    ProfilerConfig,
    SpikeGuardConfig,
    TelemetryConfig,
    TensorBoardConfig,
    WandbConfig,
)
from trainer.config.origin import Origin
from trainer.config.setting import setting
from trainer.errors import UserError


@dataclass
class LoraConfig:
    r: int = setting(8, "The adapters' rank.", least=1)
    alpha: float | None = setting(None, "An adapter's output is scaled by `alpha / r`. Default: twice `r`.", above=0)
    dropout: float = setting(0.0, "Dropout on an adapter's input.", least=0, most=1)
    target_modules: list[str] = setting([], "Patterns for linear layers or experts. Default: the blocks' linear ones.")
    train_modules: list[str] = setting([], "Patterns for modules to train whole. A classifier's head always is.")
    merge: bool = setting(False, "Export the model with the adapters merged in, instead of an adapter.")
    dora: bool = setting(False, "DoRA: also train the length of each adapted weight's rows.")


@dataclass
class ModelConfig:
    name_or_path: str | None = setting(None, "A model or a LoRA adapter, by hub name or folder. None: from scratch.")
    config: dict[str, Any] = setting({}, "Overrides of the model's config; from scratch, all of it, with `model_type`.")
    tokenizer: str | None = setting(None, "A hub name, a folder or `bytes`. Default: the model's.")
    fast_path: bool = setting(True, "Run without padding and with a chunked loss, where that gives the same result.")
    freeze: list[str] = setting([], "Patterns for weights that are not trained, such as `layers.[0-3]`.")
    lora: LoraConfig | None = setting(None, "Train LoRA adapters, and freeze the rest.")
    revision: str | None = setting(None, "The branch, tag or commit of `name_or_path` on the hub. Default: main.")
    add_tokens: list[str] = setting([], "Special tokens to add to the tokenizer. The embedding and the head grow.")
    quantize: Literal["nf4"] | None = setting(None, "QLoRA: keep the blocks' frozen weights in 4 bits. Needs `lora`.")


@dataclass
class TrainConfig:
    max_steps: int | None = setting(None, "Length of the run in steps. Give this or `num_epochs`.", least=1)
    num_epochs: int | None = setting(None, "Length of the run in passes over the data. Default: 1.", least=1)
    global_batch_size: int = setting(8, "Sequences in a step, over all ranks.", least=1)
    micro_batch_size: int | None = setting(None, "Sequences in a forward pass. Default: sized by tokens.", least=1)
    seed: int = setting(0, "Seeds the initial weights, the data order and dropout.", least=0, most=2**63 - 1)
    precision: Literal["auto", "bf16", "fp32", "fp8"] = setting("auto", "Compute type. `auto`: bf16 if it is faster.")
    activation_checkpointing: bool | Literal["selective"] = setting(
        False, "Recompute each block in the backward pass, to save memory. `selective`: keep what is slow to recompute."
    )
    keep_gathered: bool | None = setting(None, "Keep sharded weights whole through a step. Default: for small models.")
    compile: bool = setting(False, "Compile each block with torch.compile.")
    stop_after_steps: int | None = setting(None, "Save and stop at this step. The schedule is unchanged.", least=1)
    exact: bool = setting(False, "The same bits for any `parallel.replicate` and `parallel.shard`.")
    offload: list[Literal["optimizer", "activations"]] = setting([], "What to keep in host memory: either or both.")


@dataclass
class ParameterGroup:
    params: list[str] = setting([], "Patterns for its weights, as in `model.freeze`.")
    lr: float | None = setting(None, "Their peak learning rate. Default: `optimizer.lr`.", least=0)
    weight_decay: float | None = setting(None, "Their weight decay. Default: `optimizer.weight_decay`.", least=0)


@dataclass
class OptimizerConfig:
    name: str = setting("adamw", "`adamw`, `adamw_8bit`, `sgd`, `muon`, `pkg.module:Class` or `path/file.py:Class`.")
    lr: float = setting(2e-5, "The peak learning rate.", least=0)
    weight_decay: float = setting(0.0, "Weight decay. Norms and biases get none.", least=0)
    betas: tuple[float, float] | None = setting(None, "Adam's betas. Default: 0.9 and 0.999.", least=0, most=1)
    eps: float | None = setting(None, "Adam's epsilon. Default: 1e-8.", above=0)
    momentum: float | None = setting(None, "Momentum. Default: none for SGD, 0.95 for Muon.", least=0, most=1)
    options: dict[str, Any] = setting({}, "Further arguments for the optimizer's constructor.")
    max_grad_norm: float = setting(1.0, "Clip the global gradient norm to this. 0: no clipping.", least=0)
    groups: list[ParameterGroup] = setting([], "Weights with their own settings: a list of {params, lr, weight_decay}.")


@dataclass
class SchedulerConfig:
    name: Literal["cosine", "linear", "constant", "wsd"] = setting("cosine", "The rate's shape after the warm-up.")
    warmup_steps: int = setting(0, "Steps over which the rate rises to `optimizer.lr`.", least=0)
    min_lr_ratio: float = setting(0.0, "Where the decay ends, as a share of `optimizer.lr`.", least=0, most=1)
    decay_ratio: float = setting(0.1, "For `wsd`: the last share of the run, which decays.", above=0, most=1)
    warmup_ratio: float = setting(0.0, "The warm-up as a share of the run, rounded up to steps.", least=0, most=1)


@dataclass
class EmaConfig:
    enabled: bool = setting(False, "Keep a moving average of the weights, which is what is evaluated and exported.")
    decay: float = setting(0.999, "The share of the average that each update keeps.", least=0, most=1)


@dataclass
class ParallelConfig:
    replicate: int = setting(1, "Copies of the sharded model. The five degrees multiply to the ranks.", least=1)
    shard: int | None = setting(None, "Ranks over which FSDP shards. Default: all remaining ranks.", least=1)
    tensor: int = setting(1, "Ranks that divide each layer's matrices and the vocabulary.", least=1)
    context: int = setting(1, "Ranks that divide each micro-batch's tokens.", least=1)
    expert: int = setting(1, "Ranks that divide each layer's experts.", least=1)


@dataclass
class CheckpointConfig:
    save_steps: int = setting(0, "Save every this many steps. 0: not by steps.", least=0)
    save_minutes: float = setting(30.0, "Save when this long has passed since the last save. 0: not by time.", least=0)
    save_async: bool = setting(False, "Write in the background, from a copy in host memory.")
    keep_last: int = setting(0, "Keep only this many of the newest checkpoints. 0: keep all.", least=0)
    load_path: str | None = setting(None, "A checkpoint to go on from, while this run has none of its own.")
    save_hf_weights: bool = setting(True, "Export a Hugging Face folder at the end.")
    hf_steps: int = setting(0, "Also export every this many steps.", least=0)
    hf_dtype: Literal["bf16", "fp16", "fp32"] | None = setting(None, "Type of exported weights. Default: the source's.")
    extra_files: list[str] = setting([], "Files or folders to copy into each checkpoint and export.")
    each_epoch: bool = setting(False, "Also save at the end of each epoch.")


@dataclass
class EvalConfig:
    eval_steps: int = setting(0, "Evaluate every this many steps. The last step is always evaluated.", least=0)
    best_metric: str | None = setting(None, "Keep the export with the best value of this metric in `best/`.")
    greater_is_better: bool | None = setting(None, "Default: false for a loss, perplexity or divergence, else true.")
    patience: int | None = setting(None, "Finish after this many evaluations without a better value.", least=1)
    at_start: bool = setting(False, "Also evaluate before the first step, as the record of step 0.")
    each_epoch: bool = setting(False, "Also evaluate at the end of each epoch.")
    metrics: dict[str, Any] = setting({}, "Name to `exact_match` or `path/file.py:function`, to score greedy answers.")


@dataclass
class GenerationConfig:
    max_new_tokens: int = setting(256, "The most tokens of an answer.", least=1, most=2**24)
    min_new_tokens: int = setting(0, "An answer cannot end before it has this many.", least=0)
    temperature: float = setting(1.0, "For samples. 0: greedy, as an evaluation's answers always are.", least=0)
    top_p: float = setting(1.0, "Sample from the likeliest tokens that add up to this probability.", above=0, most=1)
    batch_size: int | None = setting(None, "Answers that a rank writes at once. Default: sized by memory.", least=1)
    keep_gathered: bool | None = setting(None, "Keep sharded weights whole while generating. Default: if they fit.")


@dataclass
class LoggingConfig:
    log_steps: int = setting(10, "Write a record every this many steps, and at the last.", least=1)
    report_throughput: bool = setting(True, "Add step time, tokens per second, TFLOPS and MFU to each record.")
    model_flops_per_token: float | None = setting(None, "Training FLOPs for a token. Default: counted.", above=0)
    peak_tflops: float | None = setting(None, "One device's peak, for MFU. Default: looked up or measured.", above=0)
    max_samples: int = setting(16, "How many of each evaluation set's answers, or of a rollout's, to log.", least=0)


@dataclass
class DebugConfig:
    check_nan_inf: bool = setting(True, "End the run before a non-finite update reaches the weights.")
    gc_steps: int = setting(0, "Collect garbage only every this many steps, on all ranks. 0: as Python does.", least=0)
    deterministic: bool = setting(False, "Use only deterministic kernels, which an exact resume needs on CUDA.")
    hang_seconds: float = setting(1800.0, "Report and end a run that is stuck for this long. 0: never.", least=0)


@dataclass
class Recipe:
    """A resolved recipe: `trainer.args`."""

    output_dir: str = setting("outputs/run", "The run folder: a path, or a URL such as `s3://bucket/run`.")
    trainer: str = setting("causal_lm", "A built-in family, `pkg.module:Class` or `path/file.py:Class`.")
    task: dict[str, Any] = setting({}, "That trainer's own settings.")
    model: ModelConfig = field(default_factory=ModelConfig)
    data: DataConfig = field(default_factory=DataConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    scheduler: SchedulerConfig = field(default_factory=SchedulerConfig)
    parallel: ParallelConfig = field(default_factory=ParallelConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    eval: EvalConfig = field(default_factory=EvalConfig)
    logging: LoggingConfig = field(default_factory=LoggingConfig)
    debug: DebugConfig = field(default_factory=DebugConfig)
    tensorboard: TensorBoardConfig = field(default_factory=TensorBoardConfig)
    wandb: WandbConfig = field(default_factory=WandbConfig)
    mlflow: MlflowConfig = field(default_factory=MlflowConfig)
    profiler: ProfilerConfig = field(default_factory=ProfilerConfig)
    memory_monitor: MemoryMonitorConfig = field(default_factory=MemoryMonitorConfig)
    moe_monitor: MoeMonitorConfig = field(default_factory=MoeMonitorConfig)
    telemetry: TelemetryConfig = field(default_factory=TelemetryConfig)
    spike_guard: SpikeGuardConfig = field(default_factory=SpikeGuardConfig)
    callbacks: dict[str, Any] = setting({}, "Name to {_target_: a class, and its constructor's arguments}.")
    ema: EmaConfig = field(default_factory=EmaConfig)
    generation: GenerationConfig = field(default_factory=GenerationConfig)

    def __post_init__(self) -> None:
        self.places: dict[str, str] = {}
        """Where each key was written, such as `recipe.yaml:14`."""
        self.origin = Origin()
        """What the run settled about its model when it began."""

    def error(self, key: str, problem: str) -> UserError:
        """An error about `key` that starts with where it, or else its section, was written."""
        written = key
        while written and written not in self.places:
            written = written.rpartition(".")[0]
        place = self.places.get(written)
        return UserError(f"{place}: {key} {problem}" if place else f"{key} {problem}")
