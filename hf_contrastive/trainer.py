"""`ContrastiveTrainer`: the overrides of `transformers.Trainer`."""

import copy
import os
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader
from transformers import EarlyStoppingCallback, Trainer, TrainerControl, TrainingArguments, set_seed
from transformers.trainer_pt_utils import nested_truncate

from .callbacks.evaluation_cache import EvaluationCache
from .distributed import SINGLE_PROCESS, DistributedContext
from .encoding.module_traversal import list_parameters
from .encoding.patches import set_training_mode
from .errors import ContrastiveError
from .evaluation.comparison import Comparison
from .evaluation.evaluator import Evaluator
from .export.saving import ModelArtifact, check_destination
from .losses.embedding_batch import EmbeddingBatch
from .losses.mlp_head import MLPHead
from .options import check_options, get_option_defaults
from .output.directories import lock_directory
from .output.files import translate_write_errors
from .training import (
    allocator,
    applicability,
    arguments,
    checkpoints,
    data_pipeline,
    mining_stages,
    model_output,
    setup,
)
from .training.compilation import take_over_compilation
from .training.data_pipeline import UNNAMED, name_datasets
from .training.gradient_clipping import clip_gradients
from .training.lineage import get_step_count
from .training.loaders import EvaluationDataset, StepLoader
from .training.out_of_memory import run_with_memory_fallback
from .training.publishing import Publisher, create_run_artifact, describe_run
from .training.savability import check_savable
from .training.step_loss import StepLoss, UserLoss, check_user_loss, select_user_loss
from .training.training_data import TrainingData
from .training_run import TrainingRun


class ContrastiveTrainer(Trainer):
    """A `Trainer` that fine-tunes a text embedding model by contrastive learning.

    Args:
        model: A model from `AutoModel`, a `PeftModel`, a directory or a Hub name.
        args: A `ContrastiveConfig` or `TrainingArguments`. The trainer works on a copy, `trainer.args`.
        data_collator: A `ContrastiveDataCollator`, whose length and prompts are used.
        train_dataset: Rows of texts: anything that `load_data` reads, a stream, or a dict of these by name.
        eval_dataset: The same, for `evaluate` and for the comparison with the base model.
        processing_class: The tokenizer. Defaults to the model's.
        compute_loss_func: A loss with Trainer's signature `(outputs, labels, num_items_in_batch)`, where `outputs`
            is the `EmbeddingBatch`.
        peft_config: The configuration of an adapter to add to `model`.
        loss: A function or module from an `EmbeddingBatch` to the scalar loss of that optimizer step, or a dict of
            them by dataset name. A module's parameters are trained and checkpointed. Defaults to InfoNCE, and to
            CoSENT for scored pairs.
        model_init, compute_metrics, callbacks, optimizers, optimizer_cls_and_kwargs, preprocess_logits_for_metrics:
            As in `Trainer`.

    Raises:
        ContrastiveError: If the model, the data or an option cannot be used.
    """

    model: Any
    model_wrapped: nn.Module
    control: TrainerControl

    def __init__(
        self,
        model: Any = None,
        args: TrainingArguments | None = None,
        data_collator: Any = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        model_init: Callable[..., Any] | None = None,
        compute_loss_func: Callable[..., Tensor] | None = None,
        compute_metrics: Callable[..., dict] | None = None,
        callbacks: list[Any] | None = None,
        optimizers: tuple[Any, Any] = (None, None),
        optimizer_cls_and_kwargs: tuple[type, dict[str, Any]] | None = None,
        preprocess_logits_for_metrics: Callable[[Tensor, Tensor], Tensor] | None = None,
        *,
        peft_config: Any = None,
        loss: UserLoss = None,
    ) -> None:
        self._loss_argument = loss
        self._user_loss: UserLoss = None
        config, self._token = arguments.copy_arguments(args, data_collator)
        self._peft_config, self._initialized_model = peft_config, None
        self._source = os.path.expanduser(model) if isinstance(model, str | os.PathLike) else None
        self._tokenizer = getattr(data_collator, "tokenizer", None) if processing_class is None else processing_class
        self._publisher: Publisher | None = None  # only on the main process
        self._card: dict[str, Any] = {}
        self._run: TrainingRun | None = None
        self._statistics: list[Tensor] = []
        self._prepared_objects: list[Any] = [None] * 4
        self._prepared_options: list[Any] = []
        config.enable_jit_checkpoint = False  # Every run saves on SIGTERM. Trainer's handler would report success.
        super().__init__(
            None if model is None else setup.create_trainable_model(model, config, peft_config, self._token),
            config,
            data_collator,
            train_dataset,
            eval_dataset,
            self._tokenizer,
            model_init,
            compute_loss_func=compute_loss_func,
            compute_metrics=compute_metrics,
            callbacks=callbacks,
            optimizers=optimizers,
            optimizer_cls_and_kwargs=optimizer_cls_and_kwargs,
            preprocess_logits_for_metrics=preprocess_logits_for_metrics,
        )
        self.loss_is_scaled_for_ga, self.model_accepts_loss_kwargs = True, False
        self.distributed = DistributedContext(config.process_index, config.world_size, config.device)
        self._prepare_data()
        self._initial_loss_state = self.loss.get_checkpoint_state() if model_init else {}

    def compute_loss(
        self, model: nn.Module, inputs: dict[str, Any], return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        """Return the loss of one optimizer step, and with `return_outputs` also its `EmbeddingBatch`."""
        batch = self.compute_embeddings(model, inputs)
        loss = self.loss(batch)
        return (loss, batch) if return_outputs else loss

    def compute_embeddings(self, model: nn.Module, inputs: dict[str, Any]) -> EmbeddingBatch:
        """Encode a batch. An override of `compute_loss` calls this to get the embeddings with gradient.

        Args:
            model: The `model` argument of `compute_loss`.
            inputs: The `inputs` argument of `compute_loss`.

        Returns:
            The embeddings of the complete optimizer step, or of one evaluation batch.

        Raises:
            ContrastiveError: If `inputs` does not come from one of the trainer's dataloaders.
        """
        if "pair_indices" not in inputs:
            fix = "For a collator's, use info_nce_loss."
            raise ContrastiveError(f"`inputs` must come from the trainer's dataloader. {fix}")
        if "embeddings" in inputs:  # Evaluation has already encoded the texts, and every rank scores every row.
            pooled, distributed = inputs["embeddings"], SINGLE_PROCESS
        else:
            pooled, distributed = self.embedder.encoder.encode_step(model, inputs["step_inputs"]), self.distributed
        step, statistics = self.state.global_step + 1, self._statistics if model.training else []
        pair_indices, dataset_name = inputs["pair_indices"], inputs["dataset_name"]
        return EmbeddingBatch(pooled, pair_indices, dataset_name, step, distributed, statistics=statistics)

    # Model and data

    def _prepare_data(self) -> None:
        """Run the data pipeline, unless the model, the datasets and the options are unchanged since the last call."""
        args, objects = self.args, [self.model, self.train_dataset, self.eval_dataset, self.compute_loss_func]
        options = [getattr(args, name) for name in (*get_option_defaults(), "seed", "data_seed")]
        if list(map(id, objects)) == list(map(id, self._prepared_objects)) and options == self._prepared_options:
            return
        check_options(args)
        if args.mine_negatives:
            mining_stages.create_mining_config(args)
        datasets = data_pipeline.read_datasets(self.train_dataset, args)
        eval_datasets = name_datasets(self.eval_dataset)
        self._user_loss = select_user_loss(self._loss_argument, self.compute_loss_func)
        check_user_loss(self._user_loss, args, dict.fromkeys([*datasets, *eval_datasets]))
        query_prompt = data_pipeline.resolve_query_prompt(datasets, args)
        self.embedder = embedder = setup.create_embedder(
            self.model, self._tokenizer, args, query_prompt=query_prompt, source=self._source, token=self._token
        )
        self.processing_class = self.callback_handler.processing_class = embedder.tokenizer
        self._named_prompts = data_pipeline.resolve_named_prompts([*datasets, *eval_datasets], embedder.settings, args)
        self.evaluators = {name: self._create_evaluator(name, dataset) for name, dataset in eval_datasets.items()}
        corpora = data_pipeline.read_corpora(datasets, self.train_dataset, self.evaluators.values(), args)
        self._data = data_pipeline.tokenize_datasets(datasets, corpora, embedder, args) if datasets else None
        # The optimizer outlives a change of options, and holds the parameters of the existing head.
        head = self.loss.head if self.model is self._prepared_objects[0] else None
        head = (head or MLPHead(embedder.embedding_dim, args.seed)) if args.mlp_head else None
        self.loss: StepLoss = StepLoss(self._user_loss, args, self.model, head).to(args.device)
        self._prepared_objects, self._prepared_options = objects, copy.deepcopy(options)

    def _create_evaluator(self, name: str, dataset: Any) -> Evaluator:
        return data_pipeline.create_evaluator(name, dataset, self.embedder, self.args, self.distributed)

    @property
    def training_data(self) -> TrainingData:
        self._prepare_data()
        if self._data is None:
            raise ContrastiveError("`train_dataset` is not set. Pass one, for example load_data('pairs.csv').")
        return self._run.data if self._run and self._run.embedder is self.embedder else self._data

    def call_model_init(self, trial: Any = None) -> Any:
        if self._initialized_model is not None:
            return self._initialized_model
        return setup.create_trainable_model(super().call_model_init(trial), self.args, self._peft_config, self._token)

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        take_over_compilation(self.accelerator, self.args)
        if self.accelerator.mixed_precision == "fp16":
            # Accelerate's initial scale is too high for this loss, and on a CPU it creates no scaler.
            self.accelerator.scaler = torch.amp.GradScaler(self.args.device.type, self.args.fp16_initial_scale)
            self.accelerator.native_amp = True

    def create_optimizer(self, model: Any = None) -> torch.optim.Optimizer:
        optimizer = super().create_optimizer(model)
        setup.check_optimizer(optimizer, self.model)
        self.loss.register_parameters(optimizer, self.args.weight_decay, has_scheduler=self.lr_scheduler is not None)
        # This is the last hook before DDP wraps the model. DDP would wait for the gradients of unused parameters.
        if self._run and self.is_in_train and self.distributed.world_size > 1:
            for weight in setup.find_unused_parameters(self.embedder.encoder):
                self._run.cleanup.callback(weight.requires_grad_(False).requires_grad_, True)
        return optimizer

    def get_train_dataloader(self) -> DataLoader:
        return StepLoader(self.training_data, self.embedder, self.args, self.distributed)

    def get_resumed_dataloader(self, dataloader: StepLoader, num_batches: int) -> DataLoader:
        return dataloader.skip_items(num_batches)

    # Training

    def train(self, resume_from_checkpoint: Any = None, trial: Any = None, ignore_keys_for_eval: Any = None) -> Any:
        """Train the model and compare it with the base model. The arguments and the result are those of `Trainer`.

        Raises:
            TrainingFailed: If the model diverges or collapses.
            ContrastiveError: If the data has no negatives, or the checkpoint does not match this run.
            OutputError: If the output directory is in use, or the run would replace a file that it did not write.
            KeyboardInterrupt, SystemExit: After SIGINT or SIGTERM, once the step and a checkpoint are complete.
        """
        requested = self.args.resume_from_checkpoint if resume_from_checkpoint is None else resume_from_checkpoint
        if self.model_init is not None:
            # The callbacks need the final model, and Trainer applies a trial's options only after `model_init`.
            self._hp_search_setup(trial)
            set_seed(self.args.seed)
            self.model = self.model_wrapped = self.call_model_init(trial).to(self.args.device)
            self.loss.load_state_dict(self._initial_loss_state, strict=False)
        with ExitStack() as stack:
            directory = Path(self._get_output_dir(trial))
            lock = partial(stack.enter_context, lock_directory(directory, "run"))
            self.distributed.run_on_writers(lock, self.args.should_save)
            checkpoint = checkpoints.find_checkpoint(requested, self.args)
            previous_run, self._run = self._run, None
            self._run = run = self._create_run(directory, checkpoint, previous_run)
            del previous_run
            cleanup = stack.enter_context(run.cleanup)
            stack.enter_context(allocator.retain_freed_memory(self.args.device))
            self._initialized_model, self.is_in_train = self.model, True
            cleanup.callback(self.__dict__.update, _initialized_model=None, is_in_train=False)
            cleanup.callback(self.loss.zero_grad)
            max_steps = self.set_initial_training_values(self.args, self.get_train_dataloader())[-1]
            run.initialize_loss(max_steps)
            if self.args.push_to_hub:
                self.distributed.run_on_writers(self._check_repository, self.is_world_process_zero())
            interruption = run.prepare_output(max_steps, partial(self._save_interrupted_run, trial))
            callbacks = self.callback_handler.callbacks
            callbacks[:] = [*run.callbacks, *callbacks, interruption]
            for callback in (*run.callbacks, interruption):
                cleanup.callback(self.remove_callback, callback)
            try:
                output = super().train(checkpoint and str(checkpoint), trial, ignore_keys_for_eval)
            except KeyboardInterrupt, SystemExit:
                run.record_final_weights(self.state, is_finished=False)
                raise
            run.record_final_weights(self.state, is_finished=True)
        run.log_summary()
        return output

    def _create_run(self, directory: Path, checkpoint: Path | None, previous_run: TrainingRun | None) -> TrainingRun:
        args, callbacks = self.args, self.callback_handler.callbacks
        check_destination(Path(args.output_dir), self.model)
        if checkpoint or args.load_best_model_at_end:
            setup.check_checkpoints_load(self.model)
        if not any(isinstance(module, DistributedDataParallel) for module in self.model_wrapped.modules()):
            setup.undo_accelerate_prepare(self.model)  # An evaluation before training prepares the model without DDP.
            self.model_wrapped = self.model
        data, self._parameter_count = self.training_data, self.model.num_parameters(exclude_embeddings=True)
        with translate_write_errors("a trial copy of the model"):
            check_savable(self.embedder)
        if self._user_loss is None:
            applicability.check_negatives_exist(data, args)
        cache = EvaluationCache(self.model, self.evaluators)
        if args.load_best_model_at_end or any(isinstance(callback, EarlyStoppingCallback) for callback in callbacks):
            cache.selections.append("the checkpoint")
        hooks = [self.evaluate, self.evaluation_loop, *(callback.on_evaluate for callback in callbacks)]
        has_user_hooks = any(not hook.__module__.startswith(("transformers.", "hf_contrastive.")) for hook in hooks)
        has_user_metrics = has_user_hooks or self.compute_metrics is not None
        components = self.embedder, self.loss, cache, self.accelerator
        return TrainingRun(args, data, *components, checkpoint, has_user_metrics, previous_run, directory)

    def hyperparameter_search(self, hp_space: Any = None, compute_objective: Any = None, *args: Any, **kw: Any) -> Any:
        if compute_objective is None:
            problem = "`compute_objective` is required, because the default minimizes the sum of all metrics"
            example = "compute_objective=lambda metrics: metrics['eval_ndcg@10'], direction='maximize'"
            raise ContrastiveError(f"{problem}. For example, pass {example}.")
        return super().hyperparameter_search(hp_space, compute_objective, *args, **kw)

    def get_batch_samples(self, epoch_iterator: Any, num_batches: int, device: torch.device) -> tuple[list, Any]:
        # Resumed from its last step, a run would take one more, because Trainer tests `max_steps` only after a step.
        if self.is_in_train and self.state.global_step >= self.state.max_steps:
            self.control.should_training_stop = True
            return [], None
        interruption = self._run.interruption if self._run else None
        with interruption.stop_on_loader_error(self.state.global_step) if interruption else nullcontext():
            return super().get_batch_samples(epoch_iterator, num_batches, device)

    def training_step(self, model: nn.Module, inputs: dict[str, Any], num_items_in_batch: Any = None) -> Tensor:
        if "step_inputs" not in inputs:  # An empty accumulation item; see StepLoader.
            return torch.zeros((), device=self.args.device)
        run_step = partial(super().training_step, model, num_items_in_batch=num_items_in_batch)
        loss = run_with_memory_fallback(run_step, inputs, self.embedder.encoder, self._reset_step)
        self.loss.check_options_applied()
        self.loss.average_gradients(self.distributed)
        if self._run and self.is_in_train:
            self._run.health.record_step(loss, inputs["has_negatives"] or self._user_loss is not None)
            self._run.metrics.record_step(self._statistics, len(inputs["step_inputs"].texts.values))
        return loss

    def _reset_step(self) -> None:
        self.loss.zero_grad()
        self._statistics.clear()

    def floating_point_ops(self, inputs: dict[str, Any]) -> int:
        # Trainer would count the parameters again in every step.
        return 6 * inputs["input_ids"].numel() * self._parameter_count

    def _clip_grad_norm(self, model: nn.Module) -> Tensor:
        self.accelerator.unscale_gradients()
        return clip_gradients(list_parameters(model, self.loss), self.args.max_grad_norm)

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if self._run and self.is_in_train and ("grad_norm" in logs or "train_runtime" in logs):
            self._run.health.check_steps()
            logs.update(self._run.metrics.collect_metrics())
            if (scaler := self.accelerator.scaler) is not None:
                logs.update(fp16_scale=scaler.get_scale(), fp16_skipped_steps=self._run.state.skipped_steps)
        super().log(logs, start_time)

    # Evaluation

    @property
    def comparisons(self) -> dict[str, Comparison]:
        """The last run's comparison with its base model, under `eval` or under each evaluation dataset's name."""
        return self._run.comparison.comparisons if self._run else {}

    def get_eval_dataloader(self, eval_dataset: Any = None) -> DataLoader:
        self._prepare_data()
        key, batch_size = UNNAMED if eval_dataset is None else eval_dataset, self.args.per_device_eval_batch_size
        for name, dataset in name_datasets(self.eval_dataset).items():
            if dataset is key or (isinstance(key, str) and name == key):
                return EvaluationDataset(name, self.evaluators[name]).create_loader(batch_size)
        if eval_dataset is None:
            raise ContrastiveError("`eval_dataset` is not set. Pass one to the trainer or to evaluate().")
        return EvaluationDataset(UNNAMED, self._create_evaluator(UNNAMED, eval_dataset)).create_loader(batch_size)

    def get_test_dataloader(self, test_dataset: Any) -> DataLoader:
        return self.get_eval_dataloader(test_dataset)

    def evaluation_loop(
        self,
        dataloader: DataLoader,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        if self._run and self.is_in_train:
            self._run.health.check_model()
        output = super().evaluation_loop(dataloader, description, prediction_loss_only, ignore_keys, metric_key_prefix)
        dataset: Any = dataloader.dataset
        result = dataset.evaluator.evaluate(dataset.embeddings)
        del dataset.embeddings
        if self._run and self.is_in_train:
            self._run.cache.store_result(dataset.evaluator, result)
        for name, value in result.metrics.items():
            output.metrics.setdefault(f"{metric_key_prefix}_{name}", value)
        return output

    @torch.no_grad()
    def prediction_step(
        self, model: nn.Module, inputs: dict[str, Any], prediction_loss_only: bool, ignore_keys: Any = None
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        # Every rank has the full batch, so nothing is gathered. Truncating weights a short batch correctly.
        self.gather_function = lambda values: nested_truncate(values, len(inputs["pair_indices"]))
        with set_training_mode(self.loss, training=False):
            loss = self.compute_loss(model, inputs)
        if prediction_loss_only:
            return loss, None, None
        batch = self.compute_embeddings(model, inputs)
        if (scores := batch.pair_indices.scores) is not None:
            return loss, (batch.anchor * batch.positive).sum(-1), scores
        # Trainer pads batches of different widths with -100, so masked candidates get the same value.
        return loss, (batch.anchor @ batch.candidates.T).masked_fill(~batch.candidate_mask, -100), batch.target_indices

    # Checkpoints

    def _get_output_dir(self, trial: Any) -> str:
        if self._run and self.is_in_train and self._run.checkpoints.is_redirected:
            return str(self._run.checkpoints.staging_directory)
        return super()._get_output_dir(trial)

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        if not (self._run and self.is_in_train):
            return super()._save_checkpoint(model, trial)
        with self._run.checkpoints.stage_checkpoint(self.state) as path:
            super()._save_checkpoint(model, trial)
        if self.args.push_to_hub:
            self._push_from_checkpoint(str(path))
        self._run.checkpoints.delete_oldest(protected=[path, self.state.best_model_checkpoint])

    def _save_interrupted_run(self, trial: Any) -> None:
        self._save_checkpoint(self.model_wrapped, trial)
        self.control = self.callback_handler.on_save(self.args, self.state, self.control)

    def _finalize_training(self, trial: Any, num_train_samples: int, start_time: float) -> Any:
        assert self._run
        with self._run.checkpoints.redirect_trainer():  # Trainer would delete all but the best checkpoint.
            output = super()._finalize_training(trial, num_train_samples, start_time)
        if self.state.best_model_checkpoint:
            self._run.checkpoints.delete_oldest(protected=[self.state.best_model_checkpoint])
        return output

    # Saving and the Hub

    def _get_step_count(self) -> int:
        return self._run.get_step_count(self.state) if self._run else get_step_count(self.model)

    def _is_verdict_current(self) -> bool:
        """Return whether the weights and settings are those that the last run compared with the base model."""
        if not (self._run and self.comparisons and self._run.embedder.settings == self.embedder.settings):
            return False
        return self._run.has_final_weights(model_output.compute_weights_digest(self.model))

    def _create_artifact(self, **card: Any) -> ModelArtifact:
        """Describe the current model. If `card` is valid, it also applies to later saves."""
        facts: dict[str, Any] = {"steps": self._get_step_count()}
        if self._user_loss is not None:
            facts["loss"] = self.loss.compute_fingerprint()["the loss"]
        comparisons = self.comparisons if self._is_verdict_current() else {}
        history = describe_run(self.model, self.args, facts, comparisons, self._card | card)
        self._card |= card
        return create_run_artifact(self.embedder, self._named_prompts, history)

    def _write_model_files(self, directory: Path, is_checkpoint: bool = False) -> None:
        self._create_artifact().save(directory, is_checkpoint, self.hub_model_id)
        (args := copy.copy(self.args)).hub_token = None  # It may have been set after the trainer was created.
        torch.save(args, directory / "training_args.bin")
        if self._run and is_checkpoint:
            self._run.save_state(directory)

    def _write_model(self, directory: Path, is_checkpoint: bool = False) -> None:
        if self._run:
            self._run.health.check_model()
        if not self.args.should_save:
            return
        if is_checkpoint and self.is_in_train and self._run and self._run.checkpoints.is_redirected:
            return self._write_model_files(directory, is_checkpoint)
        # The report quotes the evaluation data, so it is not copied to other directories.
        is_output_directory = directory.resolve() == Path(self.args.output_dir).resolve()
        texts = self._run.comparison.files if self._run and is_output_directory and self._is_verdict_current() else {}
        write_files = partial(self._write_model_files, is_checkpoint=is_checkpoint)
        model_output.save_model(directory, self.embedder, write_files, texts, is_trained=self._get_step_count() > 0)

    def save_model(self, output_dir: str | os.PathLike[str] | None = None, _internal_call: bool = False) -> None:
        """Write the model with its pooling, prompts, length limit and card, and upload it if `push_to_hub` is set.

        Args:
            output_dir: The destination. Defaults to `args.output_dir`.

        Raises:
            TrainingFailed: If the model has diverged or collapsed.
            OutputError: If the destination is in use, is the source of the trained model, or has a file of the same
                name that this library did not write. A trained model is then saved in a subdirectory.
        """
        self._write_model(directory := Path(output_dir or self.args.output_dir), is_checkpoint=_internal_call)
        if self.args.push_to_hub and not _internal_call and (publisher := self._get_publisher()):
            publisher.push_model(self._create_artifact(), directory, "Model save", None).result()

    def create_model_card(self, **card: Any) -> None:
        """Write README.md in `args.output_dir`, or in its `unsaved-run` while it holds other weights.

        Args:
            **card: Any of `language`, `license`, `tags`, `model_name`, `finetuned_from` and `dataset`.
        """
        artifact = self._create_artifact(**card)
        if self.is_world_process_zero():
            write_card = partial(artifact.write_card, name=self.hub_model_id)
            model_output.write_card(Path(self.args.output_dir), self.model, write_card)

    def init_hf_repo(self, token: str | None = None, private: bool | None = None) -> None:
        if self.args.process_index == 0:
            self._publisher = Publisher(self.args, token or self.args.hub_token or self._token, private)
            self.hub_model_id = self._publisher.repository.name

    def _get_publisher(self) -> Publisher | None:
        if self._publisher is None:
            self.init_hf_repo()
        if self._publisher and self._run:
            self._publisher.run_start_time = self._run.state.start_time
        return self._publisher

    def _check_repository(self) -> None:
        if publisher := self._get_publisher():
            publisher.check_repository()

    def push_to_hub(
        self,
        commit_message: str | None = "End of training",
        blocking: bool = True,
        token: str | None = None,
        revision: str | None = None,
        private: bool | None = None,
        **card: Any,
    ) -> Any:
        """Save the model in `args.output_dir`, then upload it in one commit.

        Args:
            commit_message, blocking, token, revision: As in `Trainer`.
            private: Whether a new repository is private. Defaults to `hub_private_repo`, then to True.
            **card: As in `create_model_card`.

        Returns:
            The `CommitInfo`, or a future of it if `blocking` is False; None on all but the main process.

        Raises:
            ContrastiveError: If the token lacks write access or the upload fails.
        """
        self.callback_handler.on_push_begin(self.args, self.state, self.control)
        try:
            artifact = self._create_artifact(**card)
        finally:  # Invalid card arguments must not lose the trained model.
            self._write_model(directory := Path(self.args.output_dir))
        if token or private is not None:
            self.init_hf_repo(token, private)
        if (publisher := self._get_publisher()) is None:
            return None
        upload = publisher.push_model(artifact, directory, commit_message or "End of training", revision)
        return upload.result() if blocking else upload

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        if self._run and self._run.checkpoints.is_redirected:  # `_save_checkpoint` calls this again after the commit.
            return
        if (publisher := self._get_publisher()) and publisher.should_push_checkpoint():
            self.callback_handler.on_push_begin(self.args, self.state, self.control)
            publisher.push_checkpoint(self._create_artifact(), Path(checkpoint_folder), self.state.global_step)

    def _finish_current_push(self) -> None:
        if self._publisher:
            self._publisher.wait_for_upload()
