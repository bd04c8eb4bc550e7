#!/bin/bash
# Train on several nodes under SLURM, save when out of time, cancelled or pre-empted, and requeue when out of time.
#
#   sbatch --nodes 4 recipes/slurm.sbatch --model MODEL --data DATA --strategy fsdp2 --ckpt-folder /shared/run
#
# The folder must be on storage that all nodes share. The 300 s of notice must cover a step and a save.
# A job that is cancelled or pre-empted gets only the site's KillWait, by default 30 s, so also give --save-every.
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

main_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)

# How long torchrun lets its ranks save after a signal. torch 2.11 has no such setting, and gives them 30 s.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=280
if ! torchrun --help | grep -q -e --shutdown-timeout; then
    echo "warning: this torchrun has no --shutdown-timeout, so a step and a save must take under 30 s;" \
        "upgrade to torch 2.13, or give --save-every" >&2
fi

srun --kill-on-bad-exit torchrun --nnodes "$SLURM_NNODES" --nproc-per-node "${RANKS_PER_NODE:-gpu}" \
    --rdzv-backend c10d --rdzv-endpoint "$main_node:${MAIN_PORT:-29500}" --rdzv-id "$SLURM_JOB_ID" \
    --signals-to-handle SIGTERM,SIGINT,SIGHUP,SIGUSR1 \
    -m sftlib train "$@" --auto-resume &
job=$!

# srun passes SIGUSR1 on to every torchrun, and torchrun to its ranks, which finish the step and save.
# SIGTERM is from scancel or from pre-emption, after which SLURM itself decides whether the job runs again.
trap 'is_out_of_time=1; kill -USR1 "$job"' USR1
trap 'is_cancelled=1; kill -USR1 "$job"' TERM
while true; do
    wait "$job"
    status=$?
    kill -0 "$job" 2>/dev/null || break  # `wait` also returns when a signal arrives
done

if [ -n "${is_out_of_time:-}" ] && [ -z "${is_cancelled:-}" ] && [ "$status" -ne 0 ]; then
    scontrol requeue "$SLURM_JOB_ID"
    exit 0
fi
exit "$status"
