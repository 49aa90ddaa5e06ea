"""Draft methods. Each is one module with its model, its loss and its export."""
