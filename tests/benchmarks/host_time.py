"""The host's time for a training step, measured on a CPU.

    python tests/benchmarks/host_time.py

The model has the 12 layers of BERT-base at a width of 8, so nearly all of the time is Python and operator dispatch:
a lower bound for a step on any GPU. `ours-replay` omits the encoder's passes, as the replay of a CUDA graph does.
The time is the CPU time of the training thread.
"""

import argparse
import random
import statistics
import tempfile
import time
from contextlib import nullcontext, redirect_stdout

import datasets
import libraries
import torch
import transformers

from hf_contrastive.encoding import cuda_graphs

CONFIGURATIONS = ("baseline", "ours", "ours-replay")
WARMUP_STEPS, BATCH_SIZE, HIDDEN_SIZE, MAX_LENGTH = 5, 16, 8, 32
WORDS = [f"word{index}" for index in range(200)]


class EmptyGraphRecorder:
    """Replaces `CudaRecorder`. A replay does nothing, so all of the step's other work remains, autograd's included."""

    warm_up = forbid_synchronization = staticmethod(nullcontext)

    def __init__(self, device):
        pass

    def capture_function(self, function):
        return lambda: None, function()


def save_narrow_model(directory):
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    tokenizer = transformers.BertTokenizer(vocab={token: index for index, token in enumerate(vocabulary)})
    config = transformers.BertConfig(
        vocab_size=len(vocabulary),
        hidden_size=HIDDEN_SIZE,
        intermediate_size=HIDDEN_SIZE,
        num_attention_heads=1,
        initializer_range=0.2,  # With the default, the embeddings of all texts are nearly equal.
        hidden_dropout_prob=0.0,  # A CPU would spend time on masks that a GPU generates in its kernels.
        attention_probs_dropout_prob=0.0,
    )
    transformers.BertModel(config).save_pretrained(directory)
    tokenizer.save_pretrained(directory)


def create_dataset(row_count):
    rng, columns = random.Random(0), ("anchor", "positive", "negative")
    rows = [{column: " ".join(rng.sample(WORDS, 3)) for column in columns} for _ in range(row_count)]
    return datasets.Dataset.from_list(rows)


def measure_step_milliseconds(configuration, model_directory, timed_steps):
    last_step, timestamps = WARMUP_STEPS + timed_steps, {}
    dataset = create_dataset(BATCH_SIZE * last_step)
    with tempfile.TemporaryDirectory() as directory, redirect_stdout(None):
        datasets.config.HF_DATASETS_CACHE = directory
        options = {"output_dir": directory, "per_device_train_batch_size": BATCH_SIZE, "max_steps": last_step}
        if configuration == "baseline":
            model = libraries.load_baseline_model(model_directory, MAX_LENGTH)
            trainer = libraries.create_baseline_trainer(model, dataset, use_cpu=True, **options)
        else:
            components = libraries.load_model(model_directory, MAX_LENGTH)
            trainer = libraries.create_trainer(
                components, dataset, use_cpu=True, cuda_graphs=configuration == "ours-replay", **options
            )
        libraries.call_after_each_step(trainer, lambda step: timestamps.update({step: time.thread_time()}))
        trainer.train()
    return 1000 * (timestamps[last_step] - timestamps[WARMUP_STEPS]) / timed_steps


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--timed_steps", type=int, default=40)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    torch.set_num_threads(1)
    cuda_graphs.CudaRecorder, cuda_graphs._check_replay = EmptyGraphRecorder, lambda actual, expected: None
    transformers.logging.disable_progress_bar()
    datasets.disable_progress_bars()

    times = {configuration: [] for configuration in CONFIGURATIONS}
    with tempfile.TemporaryDirectory() as model_directory:
        save_narrow_model(model_directory)
        for configuration in CONFIGURATIONS * args.repeats:  # Interleaved, so that a change in load affects all.
            times[configuration].append(measure_step_milliseconds(configuration, model_directory, args.timed_steps))
    print("| Configuration | Median step, ms | Range, ms | Fraction of the baseline's step |\n|---|---|---|---|")
    for configuration, values in times.items():
        median = statistics.median(values)
        fraction = median / statistics.median(times["baseline"])
        print(f"| {configuration} | {median:.1f} | {min(values):.1f}-{max(values):.1f} | {fraction:.0%} |")


if __name__ == "__main__":
    main()
