"""Pure reinforcement-learning maths."""
