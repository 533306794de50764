# yaml-language-server: $schema=recipe.schema.json
# QLoRA of Llama 3.1 8B on documents of 80,000 tokens, on one GPU of 24 GiB. See docs/memory.md.
# PLANNED, NOT RUN: `surefoot plan --config configs/long_context.yaml --device 24GiB` gives its memory.
output_dir: outputs/long_context

model:
  name_or_path: meta-llama/Llama-3.1-8B
  quantize: nf4
  lora: {r: 32}
  # The model's own values. It is gated, and with these it can be planned without access. Remove them for another model.
  config:
    model_type: llama
    vocab_size: 128256
    hidden_size: 4096
    intermediate_size: 14336
    num_hidden_layers: 32
    num_attention_heads: 32
    num_key_value_heads: 8
    max_position_embeddings: 131072
    tie_word_embeddings: false

data:
  train: data/documents.jsonl
  max_seq_len: 80000

train:
  global_batch_size: 4
  micro_batch_size: 1
  activation_checkpointing: true
  offload: [activations]

optimizer:
  lr: 2e-4

scheduler:
  warmup_ratio: 0.03
