# Embeddings that can be truncated, for a smaller and faster index. The full dimension is trained too, and
# evaluation reports each dimension. Serve with Embedder.from_pretrained("out", truncate_dim=64).
#   hf-contrastive train recipes/matryoshka.yaml --train_data pairs.csv --output_dir out
model: sentence-transformers/all-MiniLM-L6-v2
matryoshka_dims: [256, 128, 64, 32]
per_device_train_batch_size: 64
learning_rate: 5.0e-5
warmup_steps: 0.1
num_train_epochs: 1
