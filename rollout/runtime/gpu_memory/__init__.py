"""How a GPU's memory is divided, and how it is given back at fixed addresses."""
