# Search and RAG from plain (query, passage) pairs, in the style of BGE: a low temperature, and a hard negative for each
# row, mined before the first step. The settings follow the table in docs/performance.md, which is from small models and
# about a thousand rows; for a model of BERT-base's size or more, start from --learning_rate 3e-5.
#   hf-contrastive train recipes/retrieval.yaml --train_data pairs.csv --output_dir out
model: sentence-transformers/all-MiniLM-L6-v2
mine_negatives: 1
temperature: 0.025
per_device_train_batch_size: 32
learning_rate: 1.0e-4
warmup_steps: 0.1
num_train_epochs: 2
