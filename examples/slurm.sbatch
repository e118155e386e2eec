#!/usr/bin/env bash
# A sweep on a Ray cluster that lives inside one Slurm job. Pre-empted or out of time, it saves,
# returns to the queue and goes on where it was.
#
#   sbatch examples/slurm.sbatch search_space.yaml --study studies/mine [more options of `sweep`]
#
# Submit it from a folder that all nodes share, with the Python environment active.

#SBATCH --job-name=autotune
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=32
#SBATCH --gpus-per-node=8
#SBATCH --mem=0
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# Five minutes before the end, warn this script alone, so that Ray stays up while trials save.
#SBATCH --signal=B:USR1@300

set -euo pipefail

# Whoever can reach a Ray cluster without a token can run code on it.
export RAY_AUTH_MODE=token
RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_TOKEN RAY_USAGE_STATS_ENABLED=0

mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
# Jobs that share a node must not share a port. Ray's own workers use those below 20000.
port=$((20000 + SLURM_JOB_ID % 10000))
address="${nodes[0]}:$port"

ray_steps=()
sweep=
warned=
on_warning() {
  warned=${warned:-$1}
  if [[ -n $sweep ]]; then kill -TERM "$sweep" 2>/dev/null || true; fi
}
trap 'on_warning USR1' USR1
trap 'on_warning TERM' TERM
trap 'kill "${ray_steps[@]}" 2>/dev/null || true' EXIT

# Pre-emption with a grace time sends TERM to every process of every step, but not to this script.
# So Ray runs with TERM blocked, under a shell that passes the signal on to this script.
# shellcheck disable=SC2016
shielded='
  trap "scancel --batch --signal=TERM $SLURM_JOB_ID" TERM
  env --block-signal=TERM "$@" &
  while kill -0 $! 2>/dev/null; do wait $!; done'

start_ray() {
  srun --nodes=1 --ntasks=1 --nodelist="$1" --cpus-per-task="$SLURM_CPUS_PER_TASK" \
    bash -c "$shielded" shield \
    ray start "${@:2}" --num-cpus="$SLURM_CPUS_PER_TASK" --block &
  ray_steps+=($!)
}
start_ray "${nodes[0]}" --head --port="$port" --include-dashboard=false
for node in "${nodes[@]:1}"; do start_ray "$node" --address="$address"; done

# The sweep plans for the nodes that it finds, so wait for them all.
timeout 600 python - "$address" "${#nodes[@]}" <<'PYTHON' || [[ -n $warned ]]
import sys, time
import ray

address, wanted = sys.argv[1], int(sys.argv[2])
while not ray.is_initialized() or sum(node["Alive"] for node in ray.nodes()) < wanted:
    time.sleep(2)
    try:
        ray.init(address=address, ignore_reinit_error=True, logging_level="ERROR")
    except ConnectionError:
        pass
PYTHON

status=143
if [[ -z $warned ]]; then
  autotune sweep "$@" --address "$address" &
  sweep=$!
  # A signal ends `wait` early, while the sweep is still saving.
  while kill -0 "$sweep" 2>/dev/null; do wait "$sweep" || true; done
  wait "$sweep" && status=0 || status=$?
fi

# TERM means pre-empted, which Slurm requeues by itself, or cancelled, which must stay so.
if [[ $warned == USR1 && $status != 0 ]]; then scontrol requeue "$SLURM_JOB_ID"; fi
exit "$status"
