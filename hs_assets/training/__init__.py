"""Trains a draft from hidden states, which are either stored or computed online, on one or many GPUs."""
