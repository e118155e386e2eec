#!/usr/bin/env bash
# GRPO on GSM8K. Don't edit; it's shared.
set -xeuo pipefail

project='rl demo'
MODEL=${DEMO_MODEL:-Qwen/Qwen2.5-0.5B-Instruct}
data_dir="$HOME/data/gsm8k"
max_response=$((1024 * 2))
stamp=$(date +%Y%m%d)
train_files="['$data_dir/train.parquet', '$data_dir/extra.parquet']"
use_kl=true
size=small

kl=(actor_rollout_ref.actor.use_kl_loss=$use_kl actor_rollout_ref.actor.kl_loss_coef=0.002)

if [ -n "$DEBUG" ]; then
    export HYDRA_FULL_ERROR=1
fi

case $size in
    large) batch=1024 ;;
    tiny|small) batch=256 ;;
    *) batch=64 ;;
esac

ACTOR=(
    actor_rollout_ref.actor.optim.lr=2e-6   # 1e-6 was slow
    # actor_rollout_ref.actor.optim.lr=9e-6
    actor_rollout_ref.actor.ppo_mini_batch_size=$((batch / 4))
)
ACTOR+=(actor_rollout_ref.actor.clip_ratio_high=0.28)

cat > notes.txt <<END
data.train_batch_size=1 isn't used
END

PYTHONUNBUFFERED=1 python3 -m verl.trainer.main_ppo \
    algorithm.adv_estimator=grpo \
    data.train_files="$train_files" \
    data.val_files=$data_dir/test.parquet \
    data.train_batch_size=${batch} \
    data.max_response_length=$max_response \
    data.filter_overlong_prompts=True \
    data.truncation='error' \
    actor_rollout_ref.model.path="$MODEL" \
    "${ACTOR[@]}" \
    "${kl[@]}" \
    actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu=8 \
    actor_rollout_ref.rollout.name=vllm \
    actor_rollout_ref.rollout.n=5 \
    actor_rollout_ref.rollout.top_p=0.9 \
    algorithm.use_kl_in_reward=False \
    custom_reward_function.path=reward.py \
    +custom_reward_function.reward_kwargs.strict=True \
    trainer.logger='["console","mlflow"]' \
    trainer.project_name="$project" \
    trainer.experiment_name="${MODEL##*/}-$stamp" \
    trainer.n_gpus_per_node=4 \
    trainer.nnodes=2 \
    trainer.save_freq=-1 \
    trainer.test_freq=5 \
    trainer.total_epochs=15 "$@" 2>&1 | tee "$project.log"
