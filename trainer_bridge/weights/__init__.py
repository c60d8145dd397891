"""A trainer's weights: `WeightSource` reads them, and `WeightSync` pushes them to its servers."""
