#!/bin/bash
# `megadiff prepare` over a job array. With `megadiff` on the PATH, submit it twice with the same
# arguments: as an array, which tokenizes, and as one job, which finishes the data set.
#
#   args=(/corpora/fineweb --out /data/fineweb)
#   array=$(sbatch --parsable --array=0-31 slurm/prepare.sh "${args[@]}")
#   sbatch --dependency="afterany:${array%;*}" slurm/prepare.sh "${args[@]}"
#
# The second job also does whatever the array left undone, or says why it cannot be done.
#SBATCH --job-name=megadiff-prepare
#SBATCH --ntasks=1
#SBATCH --cpus-per-task=16
#SBATCH --mem=16G
#SBATCH --time=12:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

options=(--workers "${SLURM_CPUS_PER_TASK:-1}")
if [[ -n ${SLURM_ARRAY_TASK_ID:-} ]]; then
    share=$(((SLURM_ARRAY_TASK_ID - ${SLURM_ARRAY_TASK_MIN:-0}) / ${SLURM_ARRAY_TASK_STEP:-1}))
    options+=(--task "$share/$SLURM_ARRAY_TASK_COUNT")
fi
exec megadiff prepare "${options[@]}" "$@"
