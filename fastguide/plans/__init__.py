"""Plans: which steps run the model at all, and how to jump between them. docs/plans.md has the method."""
