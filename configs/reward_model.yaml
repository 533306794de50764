# yaml-language-server: $schema=recipe.schema.json
# Score a worked answer higher if it ends in the right number. The data: docs/families/reward-model.md
output_dir: outputs/reward_model
trainer: reward_model

model:
  name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {r: 16, alpha: 32, merge: true}

data:
  train: data/preferences/train.jsonl
  eval: data/preferences/test.jsonl
  max_seq_len: 1024

train:
  global_batch_size: 16

optimizer:
  lr: 3e-4

scheduler:
  warmup_steps: 20

checkpoint:
  hf_dtype: fp32  # The source's bf16 would round away part of so small an update.
