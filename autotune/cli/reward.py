"""`autotune reward train`."""

from pathlib import Path
from typing import Annotated

import typer

from autotune.cli.data import DataSettings, data_config


def command(
    source: Annotated[
        str, typer.Argument(metavar="DATA", help="Preference pairs, or responses with scores.")
    ],
    model: Annotated[str, typer.Option(help="The model to start from: a name or a folder.")],
    out: Annotated[Path, typer.Option("--out", "-o", help="A new folder for the reward model.")],
    settings: DataSettings = None,
    epochs: Annotated[
        int | None, typer.Option(min=1, help="Passes over the data; 1, or up to 5 if it is small.")
    ] = None,
    lr: Annotated[float, typer.Option(min=1e-12, help="AdamW's peak learning rate.")] = 2e-5,
    batch_size: Annotated[int, typer.Option(min=1, help="Prompts in one update.")] = 8,
    max_tokens: Annotated[int, typer.Option(min=8, help="Longer texts lose their start.")] = 1024,
    seed: Annotated[int, typer.Option(min=0, help="Seeds the order of the data.")] = 0,
) -> None:
    """Fit a reward model to preference pairs, and report its accuracy on held-out prompts."""
    import shlex

    from trainer.data.hub import check_model
    from trainer.data.sources import read_splits
    from trainer.rewards.pairs import pairs_of, preference_splits

    check_model(model, "--model")
    splits = preference_splits(read_splits(data_config(source, settings)))
    for notice in splits.notices:
        print(notice)
    print(f"Training on {sum(len(pairs_of(one)) for one in splits.train)} pairs.", flush=True)

    from trainer.rewards.fitting import FitSettings, fit_reward_model

    wanted = FitSettings(model, epochs, lr, batch_size, max_tokens, seed)
    fit = fit_reward_model(splits, wanted, out)
    held, longer = fit.held_out, fit.by_length.share
    if fit.truncated:
        print(f"{fit.truncated:.1%} of the training texts were too long, and lost their start.")
    print(
        f"Held-out accuracy: {held.share:.3f} (standard error {held.error:.3f}), "
        f"on {held.pairs} pairs from {held.prompts} prompts that training never saw."
    )
    print(
        f"Chance is 0.5; always taking the {'longer' if longer >= 0.5 else 'shorter'} response "
        f"gives {max(longer, 1 - longer):.3f}."
    )
    if held.share - 2 * held.error <= 0.5:
        print("That is not clearly above chance. Try more pairs, more --epochs or a higher --lr.")
    print(f"Use it with {shlex.quote(f'reward.model={out}')}")
