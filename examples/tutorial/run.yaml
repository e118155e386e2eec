model.path: HuggingFaceTB/SmolLM2-135M-Instruct
model.lora_rank: 8
data.train: prompts.csv
data.system_prompt: Be brief.
reward.function: reward.py
data.demonstration_column: answer
steps: 10
data.batch_size: 4
rollout.max_response_tokens: 12
eval.prompts: 32
