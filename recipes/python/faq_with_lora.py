"""From an FAQ to a standalone model, with mined negatives and LoRA: python faq_with_lora.py MODEL faq.csv OUT"""

import sys

from hf_contrastive import ContrastiveConfig, ContrastiveTrainer, export_model, hold_out, load_data

name, data, out = sys.argv[1:]
train, test = hold_out(load_data(data))
args = ContrastiveConfig(f"{out}-adapter", mine_negatives=1, use_peft=True, learning_rate=5e-4)
trainer = ContrastiveTrainer(name, args, train_dataset=train, eval_dataset=test)
trainer.train()
trainer.save_model()
export_model(args.output_dir, out)
