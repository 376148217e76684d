"""`hf-contrastive train`."""

from ..log import logger
from ..sweep import resume_or_train
from .job import create_config, create_trainer
from .job_data import JobData
from .job_parser import JobParser
from .output_directory import claim_output_directory


def main(argv: list[str]) -> None:
    options = JobParser("train").parse_job(argv)
    config = create_config(options)
    if str(config.resume_from_checkpoint).lower() in ("false", "no"):
        config.resume_from_checkpoint = None
    command = {name: value for name, value in vars(options).items() if name not in ("hub_token", "local_rank")}
    alternative = ", or add --resume_from_checkpoint or --overwrite_output_dir"
    with claim_output_directory(config, options.model, command, options.overwrite_output_dir, alternative) as is_retry:
        trainer = create_trainer(options.model, config, JobData(options))
        if is_retry:
            resume_or_train(trainer)
        else:
            trainer.train()
        trainer.save_model()
    logger.info(f"Saved the model in {config.output_dir}.")
    if trainer.hub_model_id:
        logger.info(f"Uploaded the model to {trainer.hub_model_id}.")
