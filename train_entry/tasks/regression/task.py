"""The regression task's model. Its loss and its scores are those of a `NumberObjective`."""

from typing import Any

import transformers

from train_entry.config.section import ModelPath
from train_entry.data.labels.label_set import Labels
from train_entry.errors import InputError, listed
from train_entry.models.heads import label_names
from train_entry.tasks.labels.heads import labels_config
from train_entry.tasks.numbers.objective import NumberObjective
from train_entry.tasks.regression.spec import RegressionSpec
from train_entry.tasks.specs import Splits
from train_entry.tasks.transformer.task import TransformerHeadTask


class Regression(RegressionSpec, TransformerHeadTask):
    """Fine-tunes a transformer to predict one number for each target column."""

    auto_class = transformers.AutoModelForSequenceClassification
    objective: NumberObjective

    def setup(self, splits: Splits) -> None:
        self.objective = NumberObjective(self)
        self.objective.fit(splits.train)

    def head_config(self) -> dict[str, Any]:
        return labels_config(Labels(self.data_keys.targets)) | {"problem_type": "regression"}

    def load_pretrained(self, path: ModelPath) -> Any:
        model = super().load_pretrained(path)
        self.objective = NumberObjective(self)
        outputs, targets = label_names(model.config), self.data_keys.targets
        if len(outputs) != len(targets) or (set(outputs) == set(targets) and outputs != targets):
            raise InputError(f"data.targets: {path} gives {listed(outputs)}. Name one column for each, in that order.")
        return model
