# One GPU, also on a machine that has several. Use fp16 on cards older than Ampere.
#   accelerate launch --config_file recipes/accelerate/one-gpu.yaml -m hf_contrastive train ...
compute_environment: LOCAL_MACHINE
distributed_type: "NO"
gpu_ids: "0"
mixed_precision: bf16
num_machines: 1
num_processes: 1
