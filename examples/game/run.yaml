model.path: HuggingFaceTB/SmolLM2-135M-Instruct
rollout.environment: game.py:guess_the_number
# The rest makes the run small enough for a CPU.
model.lora_rank: 8
steps: 8
data.batch_size: 2
rollout.max_turn_tokens: 16
eval.prompts: 16
