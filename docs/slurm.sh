#!/bin/bash
#SBATCH --nodes=2 --ntasks-per-node=1 --gpus-per-node=8 --cpus-per-task=64
#SBATCH --time=04:00:00 --requeue --open-mode=append
# A requeued job keeps its id, and so its run name: it resumes. The output folder must be on a shared disk.

head=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
output=${OUTPUT_DIR:-$PWD/model_checkpoints}
name=docvqa-$SLURM_JOB_ID
log=$output/$name.last-attempt.log
mkdir -p "$output"

# On pre-emption Slurm sends SIGTERM, the ranks save, and Slurm requeues the job.
# Before the time limit the run stops by itself, and the last line requeues it.
# Since Slurm 22.05, srun may not inherit --cpus-per-task, and would give each node one core.
srun --cpus-per-task "$SLURM_CPUS_PER_TASK" \
    torchrun --nnodes "$SLURM_NNODES" --nproc-per-node gpu --shutdown-timeout 300 \
    --rdzv-backend c10d --rdzv-endpoint "$head:29500" --rdzv-id "$SLURM_JOB_ID" \
    train_ddp.py --dataset docvqa --use-lora --output-dir "$output" --run-name "$name" \
    --exit-after-minutes 225 2>&1 | tee "$log"
status=${PIPESTATUS[0]}

# torchrun hides the ranks' exit status, so the run's own words tell a stop from a failure.
if grep -q "Stopped at step" "$log" && ! grep -q "^error:" "$log"; then
    exec scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
