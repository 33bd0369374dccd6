import pytest
import torch
import transformers

from tests.support.training import fit, history, teacher_logits
from train_entry import InputError, Trainer, load_experiment
from train_entry.config.loop import Distill
from train_entry.tasks.distillation import distillation_sum, temperatures

STUDENT = torch.tensor([[2, 0, -1], [0, 1, 0]], dtype=torch.float64)
TEACHER = torch.tensor([[1, 0, -1], [1, -1, 0]], dtype=torch.float64)


@pytest.mark.parametrize(
    ("schedule", "expected", "kd_ce", "kd_mse"),
    [
        ("constant", [8, 8], 1.1003665930, 0.0156250000),
        ("flsw", [8.8277799427, 7.1722200573], 1.1014873015, 0.0183385502),
        ("cwsm", [8.2745158724, 7.7254841276], 1.1007188453, 0.0163968746),
    ],
)
def test_the_reference_values(schedule, expected, kd_ce, kd_mse):
    for loss, value in (("kd_ce", kd_ce), ("kd_mse", kd_mse)):
        config = Distill(teacher="t", loss=loss, temperature_schedule=schedule)
        assert temperatures(config, STUDENT, TEACHER).tolist() == pytest.approx(expected, abs=1e-9)
        assert distillation_sum(config, STUDENT, TEACHER).item() / 2 == pytest.approx(value, abs=1e-9)


def test_temperatures_stay_positive_and_carry_no_gradient():
    student = torch.zeros(2, 100).index_fill(1, torch.tensor(0), 1.0) * torch.tensor([[50.0], [0.0]])
    found = temperatures(Distill(teacher="t", temperature_schedule="cwsm"), student.requires_grad_(), student.detach())
    assert found.min() > 0 and not found.requires_grad


def test_the_hard_weight_anneals_and_the_teacher_runs_once(make, messages):
    values = make("distillation")
    trainer = Trainer(load_experiment(values))
    trainer.step()
    trainer.close()
    fit(values)
    assert messages.text.count("Computing the logits") == 1
    for done, row in enumerate(history(values["output"], "train")):
        assert row["loss"] == pytest.approx(done / 9 * row["hard_loss"] + (1 - done / 9) * row["distillation_loss"])

    teacher = transformers.pipeline(
        "text-classification", values["distill"]["teacher"], top_k=None, function_to_apply="none"
    )
    assert trainer.model.config.id2label == {0: "dog", 1: "cat", 2: "bird"}
    for example, logits in zip(trainer.task.splits().train, teacher_logits(trainer).tolist(), strict=True):
        expected = {each["label"]: each["score"] for each in teacher([example.text])[0]}
        assert dict(zip(["dog", "cat", "bird"], logits, strict=True)) == pytest.approx(expected, abs=1e-5)


def test_a_student_with_another_tokenizer_takes_its_teachers_keys_and_learns_from_it_alone(make, tiny, tmp_path):
    teacher = make("tagging")
    teacher["train"]["epochs"] = 25
    fit(teacher)
    student = {
        "name": "student",
        "task": "tagging",
        "output": str(tmp_path / "student"),
        "model": {"pretrained": str(tiny("xlm-roberta"))},
        "distill": {"teacher": teacher["output"], "hard_weight": 0, "temperature": 2},
        "train": {"max_steps": 90},
    }
    experiment = load_experiment(student)
    assert (experiment.train.epochs, experiment.train.batch_size, experiment.optimizer.lr) == (None, 8, 0.01)
    assert load_experiment(student, {"optimizer.type": "sgd"}).optimizer.lr == 0.01
    assert load_experiment(experiment.to_dict()) == experiment
    assert Trainer(experiment).fit().metrics["f1"] > 0.9


def test_a_teacher_must_know_the_labels_and_the_task_must_take_one(make, tmp_path):
    values = make("distillation")
    (tmp_path / "other.csv").write_text("text,label\na,cat\nb,fish\n")
    with pytest.raises(InputError, match=r"distill\.teacher: its labels are dog, cat, bird; data\.train has 'fish'"):
        fit(values, {"data.train": tmp_path / "other.csv"})
    with pytest.raises(InputError, match="cannot learn from a teacher"):
        load_experiment(make("probe") | {"distill": values["distill"]})
