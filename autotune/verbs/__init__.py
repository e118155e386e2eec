"""What a user asks of a run: to train it, go on from it, steer it or export it."""
