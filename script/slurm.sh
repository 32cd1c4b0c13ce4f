#!/usr/bin/env bash
# Serves one model from every node of a Slurm job. Run script/setup.sh once, and then in the clone:
#   sbatch --nodes=2 script/slurm.sh models=DeepSeek-R1 infer.tp_size=8 infer.pp_size=2
# The first node answers HTTP, on loopback unless you add serve.host=0.0.0.0.
#SBATCH --job-name=chitu
#SBATCH --exclusive
#SBATCH --mem=0
set -euo pipefail

# The script runs on the first node. Its name may mean loopback there, so take an address.
address=${CHITU_ADDRESS:-$(hostname -I | cut -d' ' -f1)}
port=$((22000 + SLURM_JOB_ID % 10000))  # above serve.port's default, and below ephemeral ports
if ((SLURM_JOB_NUM_NODES > 1)); then
  set -- "$@" infer.num_nodes="$SLURM_JOB_NUM_NODES" infer.rendezvous="$address:$port"
fi

# shellcheck disable=SC2016  # SLURM_NODEID is each node's own
exec srun --ntasks-per-node=1 --cpus-per-task="$SLURM_CPUS_ON_NODE" --kill-on-bad-exit \
  bash -c 'exec "$@" infer.node_rank="$SLURM_NODEID"' chitu \
  "${CHITU_PYTHON:-.venv/bin/python}" -m chitu.serve "$@"
