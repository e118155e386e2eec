"""The trainers whose logs the doctor knows. A new one is a `log.py` and a line here."""

from autotune.integrations.deepspeed_chat.log import DEEPSPEED_CHAT
from autotune.integrations.nemo_rl.log import NEMO_RL
from autotune.integrations.openrlhf.log import OPENRLHF
from autotune.integrations.slime.log import SLIME
from autotune.integrations.swift.log import SWIFT
from autotune.integrations.trl.log import TRL, TRL_PPO
from autotune.integrations.verl.log import VERL

# Most specific first: a line goes to the first format that parses it.
TRAINERS = (TRL_PPO, VERL, OPENRLHF, SLIME, SWIFT, TRL, NEMO_RL, DEEPSPEED_CHAT)
