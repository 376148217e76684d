# A Chinese FAQ table with columns such as 问题 and 答案, in Excel or CSV. The prompt is the one that BGE's Chinese models
# were trained with; for another model, set --query_prompt to its own, or to "".
#   hf-contrastive train recipes/faq-chinese.yaml --train_data faq.xlsx --output_dir out
model: BAAI/bge-small-zh-v1.5
query_prompt: 为这个句子生成表示以用于检索相关文章：
max_length: 256
mine_negatives: 1
per_device_train_batch_size: 32
learning_rate: 2.0e-5
warmup_steps: 0.1
num_train_epochs: 3
