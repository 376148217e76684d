# Several GPUs in one machine. Set num_processes to the GPU count; the batch size is that many times
# per_device_train_batch_size.
#   accelerate launch --config_file recipes/accelerate/multi-gpu-fp16.yaml -m hf_contrastive train ...
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
gpu_ids: all
mixed_precision: fp16
num_machines: 1
num_processes: 2
