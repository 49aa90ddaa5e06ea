"""The names of the groups of prompts on which drafts are compared and reported. Decisions and reports store them."""

ALL_PROMPTS = "all prompts"
EARLIER_ROWS = "earlier rows"  # the held-out rows that the released version's data had too
GIVEN_PROMPTS = "prompts"  # those of `evaluation.prompts`


def dataset_group(dataset: str) -> str:
    """Return the name of the group of a dataset's held-out prompts."""
    return f"dataset {dataset}"


def category_group(category: str) -> str:
    """Return the name of the group of one category of `evaluation.prompts`."""
    return f"{GIVEN_PROMPTS} {category:.40}"
