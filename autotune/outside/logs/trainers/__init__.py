"""The trainers whose logs the doctor knows. A new one is a file and a line here."""

from autotune.outside.logs.trainers.deepspeed_chat import DEEPSPEED_CHAT
from autotune.outside.logs.trainers.nemo_rl import NEMO_RL
from autotune.outside.logs.trainers.openrlhf import OPENRLHF
from autotune.outside.logs.trainers.slime import SLIME
from autotune.outside.logs.trainers.swift import SWIFT
from autotune.outside.logs.trainers.trl import TRL, TRL_PPO
from autotune.outside.logs.trainers.verl import VERL

# Most specific first: a line goes to the first format that parses it.
TRAINERS = (TRL_PPO, VERL, OPENRLHF, SLIME, SWIFT, TRL, NEMO_RL, DEEPSPEED_CHAT)
