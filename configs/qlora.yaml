# yaml-language-server: $schema=recipe.schema.json
# The LoRA fine-tune, with the blocks' frozen weights in 4 bits. See docs/families/qlora.md
defaults: [lora.yaml]
output_dir: outputs/qlora

model:
  quantize: nf4
