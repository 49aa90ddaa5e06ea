"""The draft methods. Each has one module with its model, its loss and its export, listed in recipe/methods.py."""
