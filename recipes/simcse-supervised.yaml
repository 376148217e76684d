# Supervised SimCSE (Gao, Yao and Chen, 2021), for a pretrained encoder and triplets of a premise, an entailment
# and a contradiction. The best checkpoint is chosen on scored pairs, such as STS-B dev.
#   hf-contrastive train recipes/simcse-supervised.yaml --train_data nli.jsonl --eval_data dev.jsonl --output_dir out
model: google-bert/bert-base-uncased
pooling: cls
mlp_head: true
temperature: 0.05
max_length: 32
per_device_train_batch_size: 512
learning_rate: 5.0e-5
num_train_epochs: 3
eval_strategy: steps
eval_steps: 125
save_steps: 125
save_total_limit: 2
load_best_model_at_end: true
metric_for_best_model: spearman
