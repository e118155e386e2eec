"""A game from GEM (`pip install gem-llm`): guess a number from 1 to 10 in four turns."""

import gem


def guess_the_number():
    return gem.make("game:GuessTheNumber-v0-easy")
