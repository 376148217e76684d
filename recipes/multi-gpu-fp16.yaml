# Many pairs on several GPUs that lack bf16. In-batch negatives are gathered from all GPUs, so the batch size is
# 256 times the GPU count. Tested on CPU processes only.
#   accelerate launch --config_file recipes/accelerate/multi-gpu-fp16.yaml -m hf_contrastive train \
#       recipes/multi-gpu-fp16.yaml --train_data pairs.csv --output_dir out
model: google-bert/bert-base-uncased
fp16: true
max_length: 256
per_device_train_batch_size: 256
learning_rate: 5.0e-5
warmup_steps: 0.1
num_train_epochs: 3
save_total_limit: 2
