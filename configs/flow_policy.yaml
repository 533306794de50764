# yaml-language-server: $schema=recipe.schema.json
# A flow-matching policy learns to move a hand to a goal. See docs/families/policy.md
output_dir: outputs/flow_policy
trainer: examples/flow_policy.py:PolicyTrainer

task:
  observation_size: 4
  action_size: 2
  horizon: 8

data:
  train: examples/reaching/train.jsonl
  eval: examples/reaching/test.jsonl

train:
  max_steps: 1000
  global_batch_size: 64

optimizer:
  lr: 2e-3

scheduler:
  warmup_steps: 50

ema:
  enabled: true
  decay: 0.99

eval:
  eval_steps: 250

logging:
  log_steps: 50
