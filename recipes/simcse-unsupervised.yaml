# Unsupervised SimCSE (Gao, Yao and Chen, 2021), for a pretrained encoder and unlabeled sentences.
# The best checkpoint is chosen on scored pairs, such as STS-B dev. Add --bf16 on hardware that has it.
# These are the paper's settings, for a million sentences. docs/simcse.md has flags for a run of a few hundred steps.
#   hf-contrastive train recipes/simcse-unsupervised.yaml --train_data sentences.txt --eval_data dev.jsonl --output_dir out
model: google-bert/bert-base-uncased
pooling: cls
mlp_head: true
temperature: 0.05
max_length: 32
per_device_train_batch_size: 64
learning_rate: 3.0e-5
num_train_epochs: 1
eval_strategy: steps
eval_steps: 125
save_steps: 125
save_total_limit: 2
load_best_model_at_end: true
metric_for_best_model: spearman
