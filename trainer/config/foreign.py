"""Keys that other trainers use. A dotted entry matches only in that section; a bare one matches in any."""

OUR_NAMES = {
    "output_dir": "checkpoint.output_dir checkpoint_dir save_dir save_folder out_dir dump_folder default_root_dir",
    "trainer": "task_type stage trainer_class",
    "model.name_or_path": "model_name_or_path pretrained_model_name_or_path model_name model_path model_id base_model "
    "model.name model.path adapter_name_or_path lora_model_dir adapter_path",
    "model.revision": "model_revision revision_of_model",
    "model.add_tokens": "tokens special_tokens added_tokens new_tokens new_special_tokens add_special_tokens "
    "additional_special_tokens",
    "model.tokenizer": "tokenizer_name tokenizer_path tokenizer_name_or_path tokenizer_config",
    "model.lora": "peft peft_config use_peft use_lora adapter finetuning_type",
    "model.lora.r": "lora_r lora_rank model.lora.rank model.lora.dim",
    "model.lora.alpha": "lora_alpha",
    "model.lora.dropout": "lora_dropout",
    "model.lora.target_modules": "lora_target_modules lora_target target_parameters lora_target_parameters",
    "model.lora.train_modules": "modules_to_save lora_modules_to_save additional_target",
    "model.lora.dora": "use_dora peft_use_dora",
    "model.lora.merge": "merge_lora merge_adapter",
    "model.freeze": "frozen_parameters freeze_modules",
    "data.train": "dataset datasets dataset_name dataset_path data_path data_files train_file train_path train_data "
    "train_dataset data.path data.name data.file data.files",
    "data.eval": "eval_dataset eval_file eval_path validation_file validation_dataset val_dataset test_datasets "
    "data.validation data.valid data.val data.test",
    "data.eval_fraction": "val_set_size val_size validation_split validation_split_percentage validation_fraction "
    "val_split val_ratio eval_split eval_ratio test_size split_dataset_ratio",
    "data.drop_last": "dataloader_drop_last drop_last_batch drop_remainder",
    "data.max_seq_len": "max_length max_seq_length seq_len seq_length sequence_len sequence_length block_size "
    "cutoff_len model_max_length context_length",
    "data.packing": "sample_packing packed pack packed_sequence",
    "data.num_workers": "dataloader_num_workers",
    "train": "training training_args step_scheduler",
    "train.max_steps": "steps total_steps train_steps num_steps max_iters num_training_steps",
    "train.num_epochs": "epochs num_train_epochs max_epochs n_epochs",
    "train.global_batch_size": "batch_size train_batch_size total_batch_size",
    "train.seed": "random_seed data_seed",
    "train.precision": "mixed_precision dtype torch_dtype bnb_4bit_compute_dtype",
    "train.activation_checkpointing": "gradient_checkpointing enable_gradient_checkpointing "
    "enable_activation_checkpointing",
    "train.compile": "torch_compile",
    "optimizer.name": "optim optimizer_type optimizer.type optimizer._target_",
    "optimizer.lr": "learning_rate max_lr peak_lr",
    "optimizer.betas": "adam_beta1 adam_beta2 beta1 beta2",
    "optimizer.eps": "adam_epsilon epsilon",
    "optimizer.max_grad_norm": "grad_clip clip_grad clip_grad_norm gradient_clipping gradient_clip_val max_norm",
    "scheduler.name": "lr_scheduler lr_scheduler_type lr_decay_style scheduler.type",
    "scheduler.warmup_steps": "warmup num_warmup_steps lr_warmup_steps warmup_iters",
    "scheduler.warmup_ratio": "lr_warmup_ratio",
    "ema.enabled": "use_ema model_ema",
    "ema.decay": "ema_decay model_ema_decay",
    "parallel": "distributed parallelism",
    "parallel.shard": "dp_shard dp_shard_size data_parallel_shard_degree",
    "parallel.replicate": "dp_replicate dp_replicate_size data_parallel_replicate_degree",
    "parallel.tensor": "tp tp_size tensor_parallel_size tensor_parallel_degree",
    "parallel.context": "cp cp_size context_parallel_size context_parallel_degree ulysses_parallel_size",
    "parallel.expert": "ep ep_size expert_parallel_size expert_parallel_degree",
    "checkpoint.save_steps": "save_interval save_every ckpt_every_steps checkpoint.interval",
    "checkpoint.each_epoch": "save_every_epoch save_on_train_epoch_end saves_per_epoch",
    "checkpoint.save_async": "async_save async_mode is_async",
    "checkpoint.keep_last": "save_total_limit keep_latest_k max_to_keep",
    "checkpoint.save_hf_weights": "save_safetensors save_consolidated",
    "eval": "evaluation validation",
    "eval.eval_steps": "eval_interval eval_every val_every_steps val_check_interval eval.steps",
    "eval.each_epoch": "eval_every_epoch evals_per_epoch check_val_every_n_epoch",
    "eval.best_metric": "metric_for_best_model load_best_model_at_end",
    "eval.at_start": "eval_on_start eval_on_startup eval_before_train val_before_train num_sanity_val_steps",
    "eval.patience": "early_stopping early_stopping_patience",
    "eval.metrics": "compute_metrics predict_with_generate",
    "generation": "generation_config generation_kwargs sampling_params",
    "generation.max_new_tokens": "max_completion_length generation_max_length max_response_length "
    "generation.max_length generation.max_tokens",
    "logging.log_steps": "logging_steps log_interval log_freq log_every log_every_n_steps logging.steps",
    "wandb.enabled": "use_wandb",
    "wandb.project": "wandb_project",
    "debug.deterministic": "full_determinism enable_full_determinism",
    "debug.hang_seconds": "ddp_timeout",
}

OTHER_ADVICE = {
    "gradient_accumulation_steps grad_accum_steps grad_acc_steps accumulate_grad_batches": (
        "Set train.global_batch_size to the sequences in a step, over all ranks. Accumulation follows from it."
    ),
    "per_device_train_batch_size per_device_eval_batch_size local_batch_size train_micro_batch_size_per_gpu": (
        "train.global_batch_size sets the sequences in a step, and train.micro_batch_size those in a forward pass."
    ),
    "report_global_loss average_tokens_across_devices": (
        "It is not needed: the loss is always the mean over the labelled tokens of all ranks."
    ),
    "param_groups parameter_groups embedding_lr loraplus_lr_ratio": (
        "Give weights a rate of their own in optimizer.groups, such as [{params: [embed_tokens], lr: 1e-5}]."
    ),
    "eval_strategy evaluation_strategy": "Set eval.eval_steps to evaluate by steps, or eval.each_epoch by epochs.",
    "save_strategy": "Set checkpoint.save_steps to save by steps, or checkpoint.each_epoch by epochs.",
    "resize_vocab resize_token_embeddings": "It is not needed: the embedding grows to fit the tokenizer.",
    "trust_remote_code": "Surefoot runs no code that comes with a model. Build such a model in a subclass.",
    "use_rslora peft_use_rslora": "A new adapter is scaled by `alpha / r`.",
    "model.lora.task_type": "It is not needed: it follows from `trainer`.",
    "model.dropout": "The model's own dropout is set in model.config, and the adapters' in model.lora.dropout.",
    "min_lr lr_min": "Give it as a share of optimizer.lr, in scheduler.min_lr_ratio.",
    "bf16 fp16 tf32 fp8": "Set train.precision to auto, bf16, fp32 or fp8. Training in fp16 is not offered.",
    "resume resume_from_checkpoint auto_resume restore_from": (
        "The same command resumes by itself. To go on from another run's checkpoint, set checkpoint.load_path."
    ),
    "overwrite_output_dir": "A run is never overwritten. To start afresh, choose another output_dir.",
    "report_to": "Each tracker has a section: set tensorboard.enabled, wandb.enabled or mlflow.enabled.",
    "logging_dir log_dir": "Logs go into the run folder, output_dir.",
    "dataset_text_field text_column text_keys prompt_column label_column column_mapping": (
        "Name your columns in data.columns, such as {text: body} or {prompt: question, completion: answer}."
    ),
    "train_on_inputs train_on_prompt completion_only_loss assistant_only_loss": (
        "It is not needed: only completions and assistant turns are learnt. To learn all of a row, give it as `text`."
    ),
    "padding padding_free pad_to_sequence_len group_by_length rmpad rmpad_with_pos_ids use_liger_kernel": (
        "It is not needed: model.fast_path, on by default, runs without padding and with a chunked loss."
    ),
    "attn_implementation flash_attention use_flash_attention_2": "It is not needed: attention is chosen for you.",
    "fsdp fsdp_config deepspeed zero_stage data_parallel_mode sharding_strategy": (
        "It is not needed: under torchrun the model is sharded with FSDP. The layout is set in `parallel`."
    ),
    "device devices device_map num_gpus nproc_per_node world_size local_rank": (
        "The launcher decides this: torchrun --nproc-per-node N -m surefoot train --config recipe.yaml"
    ),
    "load_in_4bit use_4bit qlora quantization_config quantization_bit quantization_method bnb_4bit_quant_type": (
        "For QLoRA, set model.quantize=nf4 and model.lora.r=16."
    ),
    "load_in_8bit": "8-bit weights are not offered. For 4 bits, set model.quantize=nf4 and model.lora.r=16.",
    "bnb_4bit_use_double_quant use_bnb_nested_quant double_quantization": "Double quantization is not offered.",
    "activation_offloading enable_activation_offloading offload_activations use_unsloth_gc": (
        "Set train.offload=[activations] and train.activation_checkpointing=true."
    ),
    "offload_optimizer optimizer_offload cpu_offload enable_cpu_offload fsdp_cpu_offload": (
        "To keep the optimizer's state in host memory, set train.offload=[optimizer]."
    ),
    "tiled_mlp": "It is not needed: MLPs work through a long sequence in tiles by themselves.",
    "num_generations num_return_sequences": "With trainer=grpo, set task.group_size.",
    "reward_funcs reward_functions reward_fn": (
        "With trainer=grpo, name each in task.rewards, such as {correct: rewards.py:correct}."
    ),
    "num_iterations epsilon_high steps_per_generation": "GRPO uses each sample for one update, so nothing is clipped.",
    "use_vllm vllm_mode vllm": "Generation is by transformers. A family can put another engine in its place.",
    "generation.do_sample": "A generation.temperature of 0 is greedy, and any other samples.",
    "generation.top_k generation.num_beams generation.repetition_penalty": (
        "A sample follows generation.temperature and top_p alone, and an evaluation is greedy."
    ),
    "do_train do_eval": "It is not needed: a run trains, and evaluates when data.eval or data.eval_fraction is set.",
    "push_to_hub hub_model_id": "Upload the export in hf/latest yourself, with `hf upload`.",
    "model_type": "To train from scratch, put it in model.config.",
    "defaults": "`defaults` belongs at the top level of a recipe file.",
}
