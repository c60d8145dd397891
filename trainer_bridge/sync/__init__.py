"""`WeightSync`: push a trainer's weights to its servers."""
