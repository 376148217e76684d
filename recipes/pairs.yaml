# A starting point for a model that already embeds text, and a few thousand pairs or more: questions and answers,
# or queries and passages. Add --bf16 on hardware that has it.
#   hf-contrastive train recipes/pairs.yaml --train_data pairs.csv --output_dir out
model: sentence-transformers/all-MiniLM-L6-v2
per_device_train_batch_size: 64
learning_rate: 2.0e-5
warmup_steps: 0.1
num_train_epochs: 1
