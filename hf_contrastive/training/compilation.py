"""Moving `torch.compile` from Accelerate, which would compile the whole model, to the encoder's layers."""

from accelerate import Accelerator
from accelerate.utils import DynamoBackend, TorchDynamoPlugin

from ..config import ContrastiveConfig
from ..errors import create_option_error, format_option


def take_over_compilation(accelerator: Accelerator, args: ContrastiveConfig) -> None:
    plugin = accelerator.state.dynamo_plugin
    if plugin.backend != DynamoBackend.NO and not args.torch_compile:  # The launcher's config asks for it.
        args.torch_compile, args.torch_compile_backend = True, plugin.backend.value.lower()
        args.torch_compile_mode = plugin.mode
    accelerator.state.dynamo_plugin = TorchDynamoPlugin(backend="no")
    if args.cuda_graphs and args.torch_compile_mode in ("reduce-overhead", "max-autotune"):
        requirement = f"default or max-autotune-no-cudagraphs with {format_option('cuda_graphs')}"
        raise create_option_error("torch_compile_mode", args.torch_compile_mode, requirement)
