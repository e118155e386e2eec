"""The parts of a training step: collect, score, update and evaluate."""
