import torch

from hs_assets.drafts.checkpoint_io import new_draft
from hs_assets.recipe.draft import DraftSettings
from hs_assets_tests.support.drafts import make_batch
from hs_assets_tests.support.tiny import VOCABULARY


def make_draft(target, heads=None, disturbed=True):
    torch.manual_seed(0)
    draft = new_draft(target, DraftSettings(type="mtp", heads=heads), [], torch.arange(VOCABULARY))
    draft.calibrate(make_batch(), warm=False)
    for parameter in draft.parameters() if disturbed else ():
        parameter.data += 0.05 * torch.randn_like(parameter)
    return draft
