"""A program that logs and saves as verl does. It collapses at step 20 if its rate is too high."""

import argparse
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

parser = argparse.ArgumentParser(allow_abbrev=False)
parser.add_argument("--dir", type=Path)
parser.add_argument("--steps", type=int)
parser.add_argument("--lr", type=float)
parser.add_argument("--kl", type=float)
parser.add_argument("--resume", type=Path)
parser.add_argument("--trouble", default="")
parser.add_argument("--format", default="verl")
parser.add_argument("--validates", type=int, default=1, help="0 never, 2 only at the start")
parser.add_argument("--keep", type=int, help="As verl's max_actor_ckpt_to_keep")
parser.add_argument("--sets", action="store_true", help="Also validate on a harder set")
parser.add_argument("--decays", action="store_true", help="Log a rate that falls")
parser.add_argument("--max_steps", type=int, dest="steps")
args, _ = parser.parse_known_args()

assert not (args.keep and args.resume) or (args.resume / "actor").exists()
first = int((args.resume / "weights").read_text()) if args.resume else 0
noise = random.Random(first)
(args.dir / "launch.json").write_text(json.dumps({k: str(v) for k, v in vars(args).items()}))


def level(step):
    return 0.02 if args.lr > 1e-3 and step >= 20 else min(0.2 + 0.04 * step, 0.9)


def log(step, reward=None, score=None):
    if args.format == "verl":
        values = {"critic/score/mean": reward, "val-core/sums/acc/mean@1": score}
        values |= {"val-core/hard/acc/mean@1": score and score / 3} if args.sets else {}
        values |= {"actor/kl_loss": 0.03, "actor/pg_loss": 0.1} if reward is not None else {}
        values |= (
            {"actor/lr": args.lr * 0.9 ** (step - first)} if args.decays and step > first else {}
        )
        items = " - ".join(f"{key}:{value}" for key, value in values.items() if value is not None)
        print(f"\x1b[36m(TaskRunner pid=7)\x1b[0m step:{step} - {items}")
        return
    if reward is not None:
        print({"loss": 0.1, "reward": reward, "kl": 0.03, "epoch": step / 100})
    if score is not None and args.sets:
        print({"eval_sums_runtime": 0.1, "eval_reward": score, "epoch": step / 100})
        print({"eval_hard_runtime": 0.1, "eval_reward": score / 3, "epoch": step / 100})
    elif score is not None:
        print({"eval_loss": 0.1, "eval_reward": score, "epoch": step / 100})


def hang_with_children():
    """One child leaves the process group, as torchrun's workers do, and neither heeds SIGTERM."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    sleeper = [sys.executable, "-S", "-c", "import time; time.sleep(100)"]
    children = [subprocess.Popen(sleeper, start_new_session=leaves) for leaves in (False, True)]
    (args.dir / "pids.tmp").write_text(json.dumps([os.getpid(), *(c.pid for c in children)]))
    (args.dir / "pids.tmp").rename(args.dir.parent / "pids")
    time.sleep(100)


if args.validates:
    log(first, score=level(first))
for step in range(first + 1, args.steps + 1):
    if step == 13 and not args.resume:
        if args.trouble == "hang":
            hang_with_children()
        elif args.trouble:
            print("Traceback (most recent call last):", args.trouble, sep="\n", file=sys.stderr)
            print("ray.exceptions.ActorDiedError: The actor died", file=sys.stderr)
            sys.exit(1)
    if step % 5 == 0:
        (args.dir / f"global_step_{step}").mkdir()
        (args.dir / f"global_step_{step}" / "weights").write_text(str(step))
    if step % 5 == 0 and args.keep:
        (args.dir / f"global_step_{step}" / "actor").mkdir()
        (args.dir / f"global_step_{step}" / "actor" / "model.pt").touch()
        (args.dir / f"global_step_{step}" / "data.pt").touch()
        shutil.rmtree(args.dir / f"global_step_{step - 5 * args.keep}" / "actor", True)
    validated = args.validates == 1 and (step % 10 == 0 or step == args.steps)
    log(step, level(step) + noise.gauss(0, 0.02), level(step) if validated else None)
