"""A plain `Trainer` script, converted: python from_trainer.py MODEL pairs.csv OUT"""

import sys

from datasets import load_dataset
from transformers import AutoModel, AutoTokenizer, TrainingArguments

from hf_contrastive import ContrastiveTrainer  # was: from transformers import Trainer

name, data, out = sys.argv[1:]
# The trainer tokenizes the texts, so there is no dataset.map(tokenize).
splits = load_dataset("csv", data_files=data, split="train").train_test_split(0.2, seed=0)
trainer = ContrastiveTrainer(
    model=AutoModel.from_pretrained(name),  # was: AutoModelForSequenceClassification
    args=TrainingArguments(out, per_device_train_batch_size=64, num_train_epochs=1, eval_strategy="epoch"),
    train_dataset=splits["train"],
    eval_dataset=splits["test"],
    processing_class=AutoTokenizer.from_pretrained(name),
)
trainer.train()
trainer.save_model()
