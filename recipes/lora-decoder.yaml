# LoRA on a decoder such as Qwen or Llama, with last-token pooling. Reword the instruction for your task. For a large
# model, add --bf16 --frozen_dtype bfloat16, which halves the memory of its frozen weights.
#   hf-contrastive train recipes/lora-decoder.yaml --train_data pairs.csv --output_dir out
model: HuggingFaceTB/SmolLM2-135M-Instruct
use_peft: true
lora_r: 16
lora_alpha: 32
pooling: last
query_prompt: "Find the text that matches: "
max_length: 256
per_device_train_batch_size: 32
learning_rate: 5.0e-4
warmup_steps: 0.1
num_train_epochs: 1
