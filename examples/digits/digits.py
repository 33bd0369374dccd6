"""A small convolutional net on scikit-learn's digits: a task of your own, with every promise that podtrain makes."""

import torch
from sklearn.datasets import load_digits
from torch import nn

from podtrain import DataSection, Section, Task


class Digits(Task):
    class Model(Section):
        channels: int = 16
        dropout: float = 0.1

    class Data(DataSection):
        limit: int | None = None

    def metrics(self):
        return {"accuracy": "max"}

    def read(self, path, labelled=True):
        digits = load_digits()
        images = torch.tensor(digits.images[:, None] / 16, dtype=torch.float32)
        return list(zip(images, digits.target.tolist(), strict=True))[: self.data_keys.limit]

    def build_model(self):
        width, dropout = self.model_keys.channels, nn.Dropout(self.model_keys.dropout)
        return nn.Sequential(nn.Conv2d(1, width, 3), nn.ReLU(), nn.Flatten(), dropout, nn.Linear(36 * width, 10))

    def counts(self, batch):
        return {"loss": len(batch[1])}

    def forward(self, model, batch):
        return model(batch[0])

    def losses(self, output, batch):
        return {"loss": nn.functional.cross_entropy(output, batch[1], reduction="sum")}

    def statistics(self, model, output, batch):
        return {"right": (output.argmax(1) == batch[1]).sum(), "all": len(output)}

    def scores(self, statistics, losses):
        return {"accuracy": statistics["right"] / statistics["all"]}

    def predictions(self, model, batch):
        return [{"prediction": digit} for digit in model(batch[0]).argmax(1).tolist()]
