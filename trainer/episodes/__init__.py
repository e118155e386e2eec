"""Episodes: the turns of a model, with the tools and the environment that answer them."""
