"""What a layer is made of: its mixers, its feed-forward blocks, and what they share."""
