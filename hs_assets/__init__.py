"""From conversations to a trained speculative-decoding draft, as one Dagster asset graph."""
