"""The target model: which files it is, and the few weights that a draft borrows from it."""
