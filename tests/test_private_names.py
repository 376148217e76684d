"""Every private name of another library that the package uses, each with a test of that use."""

import ast
import inspect
import re
from pathlib import Path

import pytest
from transformers import Trainer

from hf_contrastive import ContrastiveTrainer

ROOT = Path(__file__).parents[1]
PRIVATE_NAMES = {
    # transformers: hooks for clipping, checkpoints, uploads and search trials; the switch to packed attention
    "_clip_grad_norm": "test_gradient_clipping_includes_mlp_head",
    "_internal_call": "test_resume_within_and_between_epochs_is_exact",
    "_push_from_checkpoint _finish_current_push": "test_hub_strategy_uploads_loadable_model_during_training",
    "_save_checkpoint _get_output_dir _finalize_training": "test_checkpoint_rotation_preserves_foreign_files",
    "_hp_search_setup": "test_hyperparameter_search_applies_options_per_trial",
    "_attn_implementation": "test_callbacks_fire_in_order_and_can_make_padded_calls",
    # transformers: detecting a tokenizer class that preprocesses texts
    "_encode_plus": "test_tokenizer_subclass_that_preprocesses_texts_is_called",
    # accelerate: detecting and undoing `prepare`
    "_is_accelerate_prepared _original_forward": "test_second_trainer_resets_precision_and_inherits_embedding_settings",
    # datasets: detecting a stream whose subset depends on its order
    "_ex_iterable _distributed": "test_stream_reshuffles_each_epoch_unless_subset_depends_on_order",
    # torch: attention kernels, and detecting compilation and hooks
    "_flash_attention_forward _efficient_attention_forward": "test_gpu_uses_varlen_kernel_without_host_synchronization",
    "_softmax_backward_data": "test_attention_dropout_matches_reference_with_same_mask",
    "_modules _parameters _buffers": "test_fast_traversals_match_torch",
    "_orig_mod _compiled_call_impl": "test_precompiled_model_is_not_patched",
    "_dynamo": "test_layers_compile_once_over_twenty_batches",
    "_foreach_copy_": "test_replayed_trace_gives_reference_gradients_on_other_batches",
    "_foreach_norm _foreach_mul_": "test_clipping_equals_that_of_torch",
    "_forward_hooks _forward_pre_hooks _backward_hooks": "test_fused_lora_matches_peft_with_same_dropout_mask",
    # torch: recomputing a layer's input from autograd's saved tensors
    "_raw_saved_self _raw_saved_input _version": ("test_input_recomputation_skips_modified_and_offloaded_tensors"),
    "_saved_self _saved_approximate": "test_input_recomputation_saves_memory_and_preserves_gradients",
    "_saved_input _saved_result1 _saved_result2 _saved_weight _saved_bias": (
        "test_input_recomputation_saves_memory_and_preserves_gradients"
    ),
    # torch: intercepting half-precision matmuls
    "_python_dispatch": "test_emulated_half_matmul_matches_torch",
    # argparse: validating recipe keys and suggesting flags
    "_actions _option_string_actions": "test_invalid_flag_prints_error_without_traceback",
}
# Public despite the underscore: NamedTuple's methods, and those that an evaluate.Metric must define.
DOCUMENTED = {"_asdict", "_fields", "_replace", "_info", "_compute"}


def find_private_names():
    used, defined = set(), set()
    for node in (n for file in ROOT.glob("hf_contrastive/**/*.py") for n in ast.walk(ast.parse(file.read_bytes()))):
        if isinstance(node, ast.Attribute):
            assigned = isinstance(node.ctx, ast.Store) and getattr(node.value, "id", "") == "self"
            (defined if assigned else used).add(node.attr)
        elif isinstance(node, ast.FunctionDef):
            defined.add(node.name)
        elif isinstance(node, ast.ImportFrom):
            used.update((node.module or "").split("."))
        elif isinstance(node, ast.arg):
            used.add(node.arg)
        elif isinstance(node, ast.Compare | ast.Call):  # Such as getattr(x, "_name"), or "_name" in x.
            called = getattr(getattr(node, "func", None), "id", getattr(getattr(node, "func", None), "attr", ""))
            parts = [node.left] if isinstance(node, ast.Compare) else node.args * called.endswith(("attr", "pop"))
            used |= {str(part.value) for part in parts if isinstance(part, ast.Constant)}
    overridden = vars(ContrastiveTrainer).keys() & vars(Trainer).keys()
    return {name for name in (used - defined) | overridden if re.match("_[a-z]", name)} - DOCUMENTED


def test_private_name_list_is_complete_and_tested():
    assert set(" ".join(PRIVATE_NAMES).split()) == find_private_names()
    tests = "".join(file.read_text("utf-8") for file in ROOT.glob("tests/**/test_*.py"))
    assert [test for test in PRIVATE_NAMES.values() if f"def {test}(" not in tests] == []


@pytest.mark.parametrize("name", ["_clip_grad_norm", "_push_from_checkpoint", "_finish_current_push", "save_model"])
def test_private_hook_signature_matches_trainer(name):
    assert f"self.{name}(" in inspect.getsource(Trainer)
    actual, expected = (list(inspect.signature(getattr(cls, name)).parameters) for cls in (ContrastiveTrainer, Trainer))
    assert actual == expected
