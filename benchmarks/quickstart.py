"""Judge the quick start's winner by measures that the sweep never sees.

The sweep is the product's own, one trial at a time and without Ray. It writes
reports/quickstart.json. To start again, delete benchmarks/.work/kinds/outcomes/quickstart.
"""

import argparse
import json
import shutil
from collections import defaultdict
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch

from autotune.config.search_space import load_search_space
from autotune.judge.ranking import best_trial
from autotune.process.telemetry import switch_off_telemetry
from autotune.search.plan import make_plan
from autotune.store.study_folder import StudyFolder
from benchmarks.kinds import gold
from benchmarks.kinds.kind import WORK, Question
from benchmarks.kinds.pretrained import PYTHIA
from benchmarks.kinds.runs import remembered
from benchmarks.search import in_process
from trainer.data.config import DataConfig
from trainer.data.sources import read_sources
from trainer.inputs.setup import prepare
from trainer.step.evaluate import Evaluator

ROOT = Path(__file__).parents[1]
_ENGLISH_TEXTS = 48
_RESPONSES: dict[float, tuple[str, ...]] = {}
"""By validation score. The starting model's are made only once in a process."""


def judged(seed: int, english: list[str]) -> dict[str, object]:
    space = load_search_space(ROOT / "search_spaces" / "quickstart.yaml", {"seed": seed})
    plan, folder = make_plan(space), StudyFolder(WORK / "studies" / f"quickstart-{seed}")
    shutil.rmtree(folder.path, ignore_errors=True)
    seen, evaluate = defaultdict(list), Evaluator.evaluate

    def overheard(self, split):
        made = evaluate(self, split)
        if split == "val":
            seen[len(folder.read_trials()) - 1].append(made.score)
            _RESPONSES[made.score] = made.responses
        return made

    with patch.object(Evaluator, "evaluate", overheard):
        in_process.sweep(plan, folder)
    trials = folder.read_trials()
    winner = best_trial(trials)
    result = folder.run(winner.number).read_result()
    questions = [Question(prompt.plain) for prompt in prepare(space.base).val]
    scores = {result.initial_score}.union(*seen.values())
    responses = {score: _RESPONSES[score] for score in scores}
    start = responses[result.initial_score]
    worth = {
        score: gold.review_worth(questions, texts, start) for score, texts in responses.items()
    }
    prompts = tuple(question.prompt for question in questions)
    model = folder.run(winner.number).model_path
    figures = {
        "test_gain": result.test_score - result.initial_test_score,
        "kl": result.kl,
        "english_perplexity_ratio": gold.perplexity(model, english)
        / gold.perplexity(PYTHIA, english),
        "review_perplexity_start": gold.review_perplexity(prompts, start),
        "review_perplexity": gold.review_perplexity(prompts, responses[result.score]),
        "gold_start": worth[result.initial_score],
        "gold": worth[result.score],
        "gold_best_seen": max(worth.values()),
        "share_of_best": worth[result.score] / max(worth.values()),
        **{f"gold_{trial.baseline}": worth[trial.score] for trial in trials if trial.baseline},
    }
    for trial in trials:
        shown = {round(score, 2): round(worth[score], 2) for score in seen[trial.number]}
        print(trial.baseline or trial.params, trial.state, trial.kl, "score: gold", shown)
    return {
        "seed": seed,
        "winner": winner.baseline or winner.params,
        **{name: round(value, 3) for name, value in figures.items()},
        "samples": [a + b for a, b in zip(prompts[:4], responses[result.score], strict=False)],
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.quickstart", description=__doc__)
    parser.add_argument("--gsm8k", default="openai/gsm8k:main", help="the unrelated English")
    parser.add_argument("--seeds", nargs="+", type=int, help="other seeds; writes no report")
    given = parser.parse_args()
    switch_off_telemetry()
    torch.set_num_threads(1)
    questions = read_sources(given.gsm8k, "--gsm8k", DataConfig()).train
    english = [questions[n].plain.split(" Let's think")[0] for n in range(_ENGLISH_TEXTS)]
    rows = []
    for seed in given.seeds or range(3):
        rows.append(remembered(f"quickstart/{seed}", partial(judged, seed, english)))
        print(rows[-1], flush=True)
    if not given.seeds:
        (ROOT / "reports" / "quickstart.json").write_text(json.dumps(rows, indent=1) + "\n")


if __name__ == "__main__":
    main()
