"""Padding in the labels.

The answers are random digits, so no model can have a true loss under ln 10 = 2.30 on them.
"""

import torch
import torch.nn.functional as F
from torch import nn

from lessons.common import show

PAD = 10  # the token after the ten digits
LONGEST = 16


def reported_loss(ignore_index: int) -> float:
    torch.manual_seed(0)
    model = nn.Embedding(11, 11)  # the logits of the next token, given this one
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    for _ in range(200):
        lengths = torch.randint(2, 5, (256, 1))
        lengths[0] = LONGEST  # one long answer, and all the others are padded to it
        digits = torch.randint(10, (256, LONGEST))
        is_answer = torch.arange(LONGEST) < lengths
        tokens = torch.where(is_answer, digits, PAD)

        logits = model(tokens[:, :-1])
        labels = tokens[:, 1:]
        loss = F.cross_entropy(logits.flatten(0, 1), labels.flatten(), ignore_index=ignore_index)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return loss.item()


if __name__ == "__main__":
    wrong = reported_loss(ignore_index=-100)  # the default, which no label here has
    right = reported_loss(ignore_index=PAD)
    moral = "Padding is easy to predict, and hides the real loss. models.py scores answers only."
    show({"the loss that training reports": (wrong, right)}, moral)
