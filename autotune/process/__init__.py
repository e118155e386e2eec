"""What every process of ours does about signals, its own death, telemetry and secrets."""
