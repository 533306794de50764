# yaml-language-server: $schema=recipe.schema.json
# ResNet-50 learns to read handwritten digits. The data: docs/families/image-classification.md
output_dir: outputs/image_classification
trainer: image_classification

task:
  # Enough for digits of 8 x 8 pixels. Leave this out for photographs.
  processor:
    size: {shortest_edge: 64}
  augment: {crop: 0.8, rotate: 10}

model:
  name_or_path: microsoft/resnet-50

data:
  train: data/digits/train
  eval: data/digits/test

train:
  num_epochs: 2
  global_batch_size: 32
  precision: fp32  # as `pipeline` runs the export. The page says what bf16 does to this model.

optimizer:
  lr: 1e-3

scheduler:
  warmup_steps: 10
