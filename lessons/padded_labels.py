"""Padding in the labels. The answers are random digits, so no model can have a loss under ln 10 = 2.30 on them."""

import torch
import torch.nn.functional as F
from torch import nn

from lessons.common import show

PAD, LONGEST = 10, 16


def reported_loss(ignored: int) -> float:
    torch.manual_seed(0)
    model = nn.Embedding(11, 11)  # the logits of the next token, given this one
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    for _ in range(200):
        lengths = torch.randint(2, 5, (256, 1))
        lengths[0] = LONGEST  # one long answer, and all the others are padded to it
        tokens = torch.randint(10, (256, LONGEST)).where(torch.arange(LONGEST) < lengths, PAD)
        loss = F.cross_entropy(
            model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten(), ignore_index=ignored
        )
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return loss.item()


if __name__ == "__main__":
    moral = "Padding is easy to predict, and hides the real loss. We compute logits at answer tokens only: models.py."
    show(
        {
            "the loss that training reports": (
                reported_loss(ignored=-100),
                reported_loss(ignored=PAD),
            )
        },
        moral,
    )
