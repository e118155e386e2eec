"""The model being trained, with its frozen reference."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from trainer.models.batches import micro_batches
from trainer.models.config import ModelConfig
from trainer.models.loading import load_frozen, load_trainable, share_weights
from trainer.models.network import Network
from trainer.models.placement import place
from trainer.models.plain import left_padded, run_decoder
from trainer.sequences import Sampled, Sequences, Tokens

LossFn = Callable[[slice, Tensor, Tensor | None], Tensor]


class Policy:
    def __init__(
        self,
        config: ModelConfig,
        path: str,
        *,
        seed: int = 0,
        stop_tokens: Sequence[int] = (),
        sharded: bool = False,
    ) -> None:
        placement = place(config)
        self.device = placement.device
        self.max_tokens = config.max_tokens
        frozen = load_frozen(path, "causal", placement)
        self._saved: Any
        if config.lora_rank:
            from peft import LoraConfig, get_peft_model

            model = load_trainable(path, "causal", placement) if sharded else share_weights(frozen)
            targets = config.target_modules
            lora = LoraConfig(
                r=config.lora_rank,
                lora_alpha=config.lora_alpha or 2 * config.lora_rank,
                target_modules=targets if isinstance(targets, str) else list(targets),
                task_type="CAUSAL_LM",
            )
            with torch.random.fork_rng(devices=[]):
                torch.manual_seed(seed)
                self._saved = get_peft_model(model, lora).eval()
        else:
            self._saved = model = load_trainable(path, "causal", placement)
        self.network = Network(model, config, placement)
        reference = load_trainable(path, "causal", placement) if sharded else frozen
        self.reference = Network(reference.requires_grad_(False), config, placement)
        self.hidden_size: int = model.get_output_embeddings().weight.shape[1]
        stops = model.generation_config.eos_token_id
        stops = [*stop_tokens, *(stops if isinstance(stops, list) else [stops])]
        self.stop_tokens = tuple(sorted({token for token in stops if token is not None}))

    def named_parameters(self) -> dict[str, nn.Parameter]:
        return {name: p for name, p in self.network.named_parameters() if p.requires_grad}

    def hidden(self, sequences: Sequences, reference: bool = False) -> Tensor:
        return (self.reference if reference else self.network)(sequences)

    @torch.no_grad()
    def logprobs(self, sequences: Sequences, temperature: float, reference: bool = False) -> Tensor:
        head = (self.reference if reference else self.network).model.get_output_embeddings()
        parts = []
        for rows in micro_batches(sequences, self.max_tokens):
            part = sequences.select(rows)
            logprobs = (head(self.hidden(part, reference)).float() / temperature).log_softmax(-1)
            parts.append(logprobs.gather(1, part.responses_BT[part.mask_BT][:, None])[:, 0])
        return torch.zeros(sequences.mask_BT.shape).masked_scatter(
            sequences.mask_BT, torch.cat(parts)
        )

    def token_loss(
        self,
        hidden_NH: Tensor,
        targets_N: Tensor,
        temperature: float,
        loss_fn: LossFn,
        with_entropy: bool = False,
    ) -> Tensor:
        head = self.network.model.get_output_embeddings()
        logprobs = (head(hidden_NH).float() / temperature).log_softmax(-1)
        entropy = -(logprobs.exp() * logprobs).sum(-1) if with_entropy else None
        return loss_fn(
            slice(0, len(targets_N)), logprobs.gather(1, targets_N[:, None])[:, 0], entropy
        )

    @torch.no_grad()
    def sample(
        self,
        prompts: Sequence[Tokens],
        uniforms_BT: Tensor,
        *,
        temperature: float,
        greedy: bool = False,
    ) -> Sampled:
        tokens, mask = left_padded(prompts, self.device)
        head = self.network.model.get_output_embeddings()
        out = torch.zeros(uniforms_BT.shape, dtype=torch.long)
        real = torch.zeros(uniforms_BT.shape, dtype=torch.bool)
        logprobs, entropy = torch.zeros(out.shape), torch.zeros(out.shape)
        ended, cache = torch.zeros(len(prompts), dtype=torch.bool), None
        for t in range(out.shape[1]):
            step = run_decoder(
                self.network.decoder, tokens, mask, use_cache=True, past_key_values=cache
            )
            cache = step.past_key_values
            lp = (head(step[0][:, -1]).float() / temperature).log_softmax(-1)
            cdf = lp.exp().cumsum(-1)
            drawn = (
                (cdf <= uniforms_BT[:, t, None] * cdf[:, -1:]).sum(-1).clamp(max=lp.shape[1] - 1)
            )
            tokens = (lp.argmax(-1) if greedy else drawn)[:, None]
            real[:, t] = ~ended
            out[:, t] = tokens[:, 0] * ~ended
            logprobs[:, t] = lp.gather(1, tokens)[:, 0] * ~ended
            entropy[:, t] = -(lp.exp() * lp).sum(-1) * ~ended
            ended |= torch.isin(tokens[:, 0], torch.tensor(self.stop_tokens))
            mask = torch.cat([mask, torch.ones_like(mask[:, :1])], 1)
            if ended.all():
                break
        return Sampled(Sequences(tuple(prompts), out, real), logprobs, entropy, ended)

    def save(self, folder: Path, state: dict[str, Tensor] | None = None) -> None:
        self._saved.save_pretrained(folder)
