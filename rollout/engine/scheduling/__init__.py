"""What each step computes, decided with plain lists and integers. Nothing here imports torch."""
