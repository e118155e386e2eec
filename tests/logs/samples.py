"""One run, written down as each trainer would. It collapses at step 41 unless told otherwise."""

import json
import random

RAY = "\x1b[36m(TaskRunner pid=4242)\x1b[0m "
ONSET = 41


def run(steps=60, onset=ONSET):
    rng = random.Random(0)
    return [
        {
            "step": step,
            "reward": round(
                (min(0.7, 0.3 + step / 40) if step < onset else 0.06) + rng.gauss(0, 0.02), 3
            ),
            "entropy": round((0.4 if step < onset else 5) + rng.random() / 20, 3),
            "loss": round(rng.gauss(0, 0.01), 4),
            "lr": 3e-6,
        }
        for step in range(1, steps + 1)
    ]


def healthy(steps=60):
    return run(steps, onset=steps + 1)


def _verl(row):
    return {
        "actor/entropy": row["entropy"],
        "actor/pg_loss": row["loss"],
        "actor/lr": row["lr"],
        "critic/rewards/mean": -9.0,
        "critic/score/mean": row["reward"],
    }


def _trl(row):
    names = {"loss": "loss", "learning_rate": "lr", "reward": "reward", "entropy": "entropy"}
    return {theirs: row[ours] for theirs, ours in names.items()} | {"epoch": row["step"] / 100}


def verl_console(rows):
    return "".join(
        f"{RAY}step:{row['step']} - "
        + " - ".join(f"{key}:np.float64({value})" for key, value in _verl(row).items())
        + "\n"
        for row in rows
    )


def verl_jsonl(rows):
    return "".join(json.dumps({"step": row["step"], "data": _verl(row)}) + "\n" for row in rows)


def bar(step, total=60):
    return f"\r{100 * step // total:3}%|██        | {step}/{total} [00:18<12:32,  3.86s/it]"


def trl_console(rows, buffered=False):
    """Redirected, the bar on stderr is written at once, and the dicts on stdout much later."""
    bars = [f"{bar(row['step'])}\r{' ' * 50}\r" for row in rows]
    dicts = [f"{ {key: f'{value:.4g}' for key, value in _trl(row).items()} }\n" for row in rows]
    if buffered:
        return bar(0) + "".join(bars + dicts)
    return bar(0) + "".join(one + other for one, other in zip(bars, dicts, strict=True))


def trl_history(rows):
    return json.dumps([_trl(row) | {"step": row["step"]} for row in rows])


def trainer_state(rows):
    state = {"global_step": rows[-1]["step"], "log_history": json.loads(trl_history(rows))}
    return json.dumps(state | {"max_steps": 60, "save_steps": 10}, indent=2)


def _openrlhf(row):
    return {
        "policy_loss": row["loss"],
        "actor_lr": row["lr"],
        "reward": row["reward"],
        "score": 9.0,
    }


def openrlhf_console(rows):
    prefix = "(PPOTrainer pid=7) INFO 07-01 10:00:00 ppo_trainer.py:431] ✨ Global step"
    return "".join(f"{prefix} {row['step']}: {_openrlhf(row)}\n" for row in rows)


def openrlhf_bar(rows):
    return "".join(
        f"\rEpisode [1/1]:  24%|██▍  | {8 * row['step'] + redraw}/480 [12:59<20:32,  9.70s/it, "
        f"policy_loss={row['loss']}, reward={row['reward']}, actor_lr={row['lr']}]"
        for row in rows
        for redraw in range(3)
    )


def csv(rows, header="Step,Avg Reward,entropy_mean,loss,lr"):
    return header + "\n" + "".join(",".join(map(str, row.values())) + "\n" for row in rows)


def wandb_csv(rows):
    names = [f"brisk-sun-7 - train/reward{end}" for end in ("", "__MIN", "__MAX")]
    lines = [["Step", "train/global_step", *names, "calm-sea-8 - train/reward"]]
    lines += [[3 * row["step"], row["step"], row["reward"], -1, 9, 0.5] for row in rows]
    return "".join(",".join(f'"{cell}"' for cell in line) + "\n" for line in lines)


def long_csv(rows):
    cells = [f"{row['step']},{key},{row[key]}\n" for key in ("reward", "entropy") for row in rows]
    return "step,metric,value\n" + "".join(cells)


def jsonl(rows):
    return "".join(
        json.dumps({"step": row["step"], "train": {"reward": row["reward"]}}) + "\n" for row in rows
    )


def json_columns(rows):
    return json.dumps({"rewards": [row["reward"] for row in rows], "eval_acc": [0.3, 0.1]})


def text(rows):
    return "".join(
        f"[Step {row['step']}/60] loss={row['loss']} | reward: {row['reward']}\n" for row in rows
    )


def nemo(rows, total=99):
    return "".join(
        f"\n{'=' * 25} Step {row['step']}/{total} {'=' * 25}\n▶ Preparing batch...\n"
        + "▶ Generating responses for batch of size 512...\n" * 6
        + f"\n📊 Training Results:\n  • Loss: {row['loss']}\n  • Avg Reward: {row['reward']}\n"
        "  • Mean Generation Length: 90.5\n\n⏱️  Timing:\n  • Total step time: 12.00s\n"
        for row in rows
    )


def deepspeed_chat(rows):
    return "".join(
        f"Epoch: 0 | Step: {row['step']} | PPO Epoch: 1 | Actor Loss: {row['loss']} | Critic Loss: "
        "0.1 | Unsupervised Loss: 0.0\nEnd-to-End => Latency: 3.7s, TFLOPs: 40.1\n"
        f"Average reward score: {row['reward']} | EMA reward score: 0.0\n{'-' * 40}\n"
        for row in rows
    )


def slime(rows):
    """Two optimizer steps on each rollout."""
    prefix, text = "(MegatronTrainRayActor pid=7) [2026-01-02 03:04:05] data.py:1 - ", ""
    for row in rows:
        rollout = {"rollout/raw_reward": row["reward"], "rollout/rewards": 0.0, "rollout/kl": 0.0}
        text += f"{prefix}rollout {row['step']}: {rollout}\n"
        for step in (2 * row["step"], 2 * row["step"] + 1):
            text += f"{prefix}step {step}: { {'train/kl_loss': 0.01, 'train/step': step} }\n"
    return text


FORMATS = {
    nemo: "nemo-rl-console",
    deepspeed_chat: "deepspeed-chat-console",
    slime: "slime-console",
    verl_console: "verl-console",
    verl_jsonl: "verl-jsonl",
    trl_console: "trl-console",
    trl_history: "trl-log-history",
    trainer_state: "trl-trainer-state",
    openrlhf_console: "openrlhf-console",
    openrlhf_bar: "openrlhf-console",
    csv: "csv",
    wandb_csv: "csv",
    long_csv: "csv",
    jsonl: "jsonl",
    json_columns: "json",
    text: "text",
}
