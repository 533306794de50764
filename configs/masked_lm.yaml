# yaml-language-server: $schema=recipe.schema.json
# DistilBERT adapts to the language of bank customers. The data: docs/families/masked-lm.md
output_dir: outputs/masked_lm
trainer: masked_lm

model:
  name_or_path: distilbert/distilbert-base-uncased

data:
  train: data/banking77/train.csv
  eval: data/banking77/test.csv

task:
  mask_rate: 0.15

train:
  num_epochs: 1
  global_batch_size: 32

optimizer:
  lr: 5e-5

scheduler:
  name: linear
  warmup_steps: 10
