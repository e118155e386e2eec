"""The whole way to a good model: one run of ours against a search of Optuna's over TRL."""

from autotune.process.telemetry import switch_off_telemetry

switch_off_telemetry()  # before TRL is imported
