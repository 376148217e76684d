# LoRA on a BERT-family encoder, when memory is limited or one base model serves several tasks. An adapter needs about ten
# times the learning rate of full fine-tuning. `hf-contrastive export out merged` makes it a standalone model.
#   hf-contrastive train recipes/lora-encoder.yaml --train_data pairs.csv --output_dir out
model: distilbert/distilbert-base-uncased
use_peft: true
lora_r: 16
lora_alpha: 32
per_device_train_batch_size: 64
learning_rate: 5.0e-4
warmup_steps: 0.1
num_train_epochs: 1
