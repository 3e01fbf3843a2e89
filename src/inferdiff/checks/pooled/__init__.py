"""Judge many positions together, which shows a bias below the noise floor, and name the setting behind it."""
