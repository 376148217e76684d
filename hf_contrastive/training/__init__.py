"""The parts that `ContrastiveTrainer` connects to the hooks of `Trainer`."""
