"""A complete draft method in one module: a linear map from one hidden state and the next token to the next state."""

import numpy as np
import torch

from hs_assets.drafts.autoregressive import AutoregressiveDraft
from hs_assets.drafts.layers.decoder import linear
from hs_assets.utils.device import upload


class Toy(AutoregressiveDraft):
    method = "toy"

    @staticmethod
    def new_config(target, settings, layers, vocabulary):
        return {"architectures": ["ToyDraft"], "layers": layers}

    @staticmethod
    def read_config(config, target, name):
        return config if config.get("architectures") == ["ToyDraft"] else None

    def __init__(self, target, config, vocabulary, settings):
        super().__init__(target, config, vocabulary, settings)
        self.layers = config["layers"]
        hidden_size = target.embedding.shape[1]
        self.fc = linear(2 * hidden_size, hidden_size)
        self.register_buffer("embedding", target.embedding, persistent=False)

    def unroll(self, batch, rollouts):
        hidden = batch.states[rollouts.rows, 0]
        outputs = []
        for step in range(self.steps):
            tokens = upload(np.roll(batch.input_ids, -1 - step)[rollouts.host_rows], hidden.device)
            hidden = self.fc(torch.cat([hidden, self.embedding[tokens]], 1))
            outputs.append(hidden)
        return outputs

    def export(self):
        return self.state_dict()

    def load_export(self, tensors):
        self.load_state_dict(tensors)
