# yaml-language-server: $schema=recipe.schema.json
# T5 writes out the intent of a bank customer's question. The data: docs/families/seq2seq.md
output_dir: outputs/seq2seq
trainer: seq2seq

model:
  name_or_path: google-t5/t5-small

data:
  train: data/banking77/train.csv
  eval: data/banking77/test.csv
  columns: {prompt: text, completion: category}
  max_seq_len: 128

train:
  num_epochs: 1
  global_batch_size: 32

optimizer:
  lr: 1e-3

scheduler:
  name: linear
  warmup_steps: 10
