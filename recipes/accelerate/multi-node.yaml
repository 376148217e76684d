# Several machines. num_processes counts the GPUs of all of them. Every machine needs the same data, and runs this
# with its own rank and the address of machine 0:
#   accelerate launch --config_file recipes/accelerate/multi-node.yaml --machine_rank 0 --main_process_ip ADDRESS \
#       -m hf_contrastive train ...
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
gpu_ids: all
machine_rank: 0
main_process_port: 29500
mixed_precision: bf16
num_machines: 2
num_processes: 16
rdzv_backend: static
same_network: true
