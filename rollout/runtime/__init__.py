"""What a process needs of its machine: memory, threads, a GPU's streams, process groups."""
