"""What runs the checks: it loads models, draws inputs, applies the judge and records results."""
