#!/bin/bash
# Train to the end, through preemptions, time limits and crashes:
#
#   sbatch [--nodes=4 --gpus-per-node=8 --time=... --partition=...] slurm/pretrain_380m.sh [key=value ...]
#
# CONFIG            a YAML file or a preset name (default: pretrain_380m)
# PYTHON            the interpreter (default: the checkout's .venv, or python3)
# NPROC_PER_NODE    ranks a node (default: its GPUs)
# CONTAINER         a .sif image for Apptainer, or any other image for Pyxis
# CONTAINER_MOUNTS  more folders for the container, as /a:/a,/b:/b
# MAX_FAILURES      how often the job may fail at the same checkpoint (default: 3)
#
#SBATCH --job-name=megadiff
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --requeue
#SBATCH --open-mode=append
set -uo pipefail

job=${SLURM_JOB_ID:?submit this script with sbatch}
overrides=("$@")
say() { echo "megadiff job $job: $*" >&2; }
job_field() { SLURM_TIME_FORMAT=%s squeue --noheader --jobs="$job" --format="$1"; }

# srun passes SIGUSR1 on to the launchers. It may come at any moment, so the trap is set first.
stopping='' task=''
trap 'stopping=1; [[ -n $task ]] && kill -USR1 "$task"' TERM USR1

# sbatch runs a copy of this file, so the checkout is found from the command that was submitted.
repo=$(job_field %o)
repo=${repo%/slurm/*.sh*}
[[ -f $repo/launch/multinode.py ]] || repo=$PWD
if [[ ! -f $repo/launch/multinode.py ]]; then
    say "cannot find launch/multinode.py; submit the script from megadiff's checkout"
    exit 2
fi
export PYTHONPATH=$repo${PYTHONPATH:+:$PYTHONPATH}

# A requeue runs the copy of the config that the first start made.
config=$PWD/slurm-$job.yaml
failures=$PWD/slurm-$job.failures
if [[ ${SLURM_RESTART_COUNT:-0} == 0 || ! -f $config ]]; then
    source=${CONFIG:-pretrain_380m}
    [[ -f $repo/configs/$source.yaml && ! -f $source ]] && source=$repo/configs/$source.yaml
    (umask 077 && cat -- "$source" >"$config.partial" && mv "$config.partial" "$config") || {
        rm -f "$config.partial"
        say "cannot read CONFIG=$source; give a YAML file or the name of a preset"
        exit 2
    }
    rm -f "$failures"
fi

python=${PYTHON:-python3}
container=()
mounts=$PWD:$PWD,$repo:$repo${CONTAINER_MOUNTS:+,$CONTAINER_MOUNTS}
case ${CONTAINER:-} in
    "") [[ -z ${PYTHON:-} && -x $repo/.venv/bin/python ]] && python=$repo/.venv/bin/python ;;
    *.sif) container=(apptainer exec --nv --bind "$mounts" --pwd "$PWD" "$CONTAINER") ;;
    *) container=(--container-image="$CONTAINER" --container-mounts="$mounts"
        --container-workdir="$PWD" --container-env=PYTHONPATH) ;;
esac
launcher=("${container[@]}" "$python" "$repo/launch/multinode.py" --nodes="$SLURM_JOB_NUM_NODES"
    ${NPROC_PER_NODE:+"--per-node=$NPROC_PER_NODE"} "$config" "${overrides[@]}")
step=(srun --cpu-bind=none --ntasks-per-node=1 --export=ALL --kill-on-bad-exit)

# Prints a free port and run.dir. Status 2 is a refusal, which no requeue would mend.
check() { "${step[@]}" --nodes=1 --ntasks=1 --nodelist="$SLURMD_NODENAME" "${launcher[@]}" --check; }

requeue() {
    # A job that Slurm is ending was either cancelled or is being requeued already.
    if [[ $(job_field %T) == RUNNING ]]; then
        say "$1; requeueing"
        scontrol requeue "$job"
        exit
    fi
    say "$1"
    exit 0
}

fail() {
    [[ -n $stopping ]] && requeue "stopped"
    local saved=("$run_dir"/checkpoints/step-*[0-9][0-9][0-9][0-9])
    echo "${saved[-1]##*/}" >>"$failures"
    if (($(grep -cxF -- "${saved[-1]##*/}" "$failures") >= ${MAX_FAILURES:-3})); then
        say "$1, ${MAX_FAILURES:-3} times at the same checkpoint; giving up"
        exit 1
    fi
    requeue "$1"
}

say "start $((${SLURM_RESTART_COUNT:-0} + 1)) on $SLURM_JOB_NODELIST, $(date)"
run_dir=
checked=$(check)
case $? in
    0) read -r port run_dir <<<"${checked##*$'\n'}" ;;
    2) exit 2 ;;
    *) fail "the launcher did not start" ;;
esac

master=$(scontrol show node "$SLURMD_NODENAME" | sed -n 's/.*NodeAddr=\([^ ]*\).*/\1/p')
deadline=$(job_field %e)
[[ $deadline =~ ^[0-9]+$ ]] && export MEGADIFF_DEADLINE=$deadline || deadline=
[[ -n $stopping ]] && requeue "stopped before training"
"${step[@]}" "${launcher[@]}" --master="$master:$port" &
task=$!

# The ranks stop by themselves before the deadline. If they hang, the job must still be requeued.
while kill -0 "$task" 2>/dev/null; do
    if [[ -n $deadline ]] && (($(printf '%(%s)T') > deadline - 5)); then
        fail "the ranks did not stop in time"
    fi
    sleep 1 & wait $!
done
wait "$task"
status=$?
task=

if ((status != 0)); then
    if [[ -z $stopping ]]; then
        check >/dev/null
        (($? == 2)) && exit 2
    fi
    fail "training failed (status $status)"
fi
state=$(sed -n 's/^ "state": "\([a-z_]*\)".*/\1/p' "$run_dir/status.json")
case $state in
    finished | paused) say "$state" ;;
    interrupted) requeue "interrupted" ;;
    *) fail "the allocation is over" ;;
esac
