"""Pure tensor maths: KL, advantages, losses and controllers."""
