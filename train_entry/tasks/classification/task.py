"""The classification task's model. Its loss and its scores are those of a `LabelObjective`."""

from typing import Any

import transformers

from train_entry.config.section import ModelPath
from train_entry.tasks.classification.spec import ClassificationSpec
from train_entry.tasks.labels import heads
from train_entry.tasks.labels.objectives import LabelObjective
from train_entry.tasks.specs import Splits
from train_entry.tasks.transformer.task import TransformerHeadTask


class Classification(ClassificationSpec, TransformerHeadTask):
    """Fine-tunes a sequence classifier, on the true labels and perhaps on a teacher's logits."""

    auto_class = transformers.AutoModelForSequenceClassification
    objective: LabelObjective

    def setup(self, splits: Splits) -> None:
        self.objective = heads.objective_for_training(self, splits.train)

    def head_config(self) -> dict[str, Any]:
        return heads.labels_config(self.objective.labels) | {"problem_type": heads.problem_type(self)}

    def load_pretrained(self, path: ModelPath) -> Any:
        model = super().load_pretrained(path)
        self.objective = heads.objective_of_trained(self, model.config, path)
        return model
