# yaml-language-server: $schema=recipe.schema.json
# MiniLM learns to find a maths problem's solution. The data: docs/families/causal-lm.md
output_dir: outputs/embedding
trainer: embedding

model:
  name_or_path: sentence-transformers/all-MiniLM-L6-v2

data:
  train: data/gsm8k/train.jsonl
  eval: data/gsm8k/test.jsonl
  columns: {anchor: question, positive: answer}
  max_seq_len: 256

train:
  global_batch_size: 128

optimizer:
  lr: 5e-5

scheduler:
  name: linear
  warmup_ratio: 0.1

eval:
  at_start: true
