"""What mirroring a long run to MLflow costs."""
