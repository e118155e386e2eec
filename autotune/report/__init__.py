"""Views of a folder: HTML, the terminal, MLflow and W&B."""
