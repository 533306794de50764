# yaml-language-server: $schema=recipe.schema.json
# Learn from rewards to answer small sums with the number alone. The data: docs/families/grpo.md
output_dir: outputs/grpo
trainer: grpo

task:
  rewards:
    right: exact_match
    close: examples/sums.py:closeness
  group_size: 8

model:
  name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  train: data/sums/train.jsonl
  eval: data/sums/test.jsonl

generation:
  max_new_tokens: 4

train:
  global_batch_size: 8
  max_steps: 20

optimizer:
  lr: 2e-5

eval:
  at_start: true
  eval_steps: 5
  metrics: {exact_match: exact_match}
  best_metric: eval/exact_match

checkpoint:
  hf_dtype: fp32  # The source's bf16 would round away part of so small an update.

logging:
  log_steps: 5
