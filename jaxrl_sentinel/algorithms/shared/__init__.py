"""What the shipped algorithms have in common: a network with a normaliser, and gradient descent on it."""
